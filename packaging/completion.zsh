#compdef rdmashim
local -a grant=('--policy:policy:_files' '*--device:device:(/sys/class/infiniband/*(N:t))' '*--gpu:GPU:')
if ((CURRENT == 2)); then
  _values subcommand run check learn status topo doctor addresses
  return
fi
shift words
((CURRENT--))
case $words[1] in
  run) _arguments -S $grant '*::command:_normal' ;;
  check) _arguments '*--tenant:tenant:' '--against:log:_files' --json ':policy:_files' ;;
  learn) _arguments -S {-o,--output}':policy:_files' '*--accept:guarantee:' '*::command:_normal' ;;
  status) _arguments --json --prometheus ;;
  topo) _arguments $grant '--sysfs-root:capture:_directories' --json ;;
  addresses) _arguments '--name:name:_hosts' --json ;;
  doctor) _arguments --json '::program:_command_names -e' ;;
esac
