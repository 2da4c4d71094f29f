# shellcheck shell=bash
_rdmashim() {
  local word=${COMP_WORDS[COMP_CWORD]} words='' i
  for ((i = 2; i < COMP_CWORD; i++)); do
    [ "${COMP_WORDS[i]}" = -- ] || continue
    ! declare -F _command_offset >/dev/null || _command_offset $((i + 1))
    return
  done
  case ${COMP_WORDS[COMP_CWORD - 1]} in
    --device) words=$(ls /sys/class/infiniband 2>/dev/null) ;;
    --gpu) words=$(ls /proc/driver/nvidia/gpus 2>/dev/null) ;;
    --by) words='sandbox peer' ;;
    --sort) words='sent received connections stalled name' ;;
    --peer | --reason | --interval | --policy | --tenant | --against | --output | -o | --sysfs-root) return ;;
    *)
      case $COMP_CWORD:${COMP_WORDS[1]} in
        1:*) words='run check learn status connections top apply cut uncut topo doctor addresses guard --help --version' ;;
        *:run) words='--policy --device --gpu --help --' ;;
        *:check) [[ $word != -* ]] || words='--tenant --against --json --help' ;;
        *:learn) words='--output --accept --help --' ;;
        *:status) words='--json --prometheus --help' ;;
        *:connections) words='--interval --json --help' ;;
        *:top) words='--by --sort --interval --json --help' ;;
        *:apply) [[ $word != -* ]] || words='--all --dry-run --keep --json --help' ;;
        *:cut) words='--peer --reason --dry-run --json --help' ;;
        *:uncut) words='--peer --dry-run --json --help' ;;
        *:topo) words='--policy --device --gpu --sysfs-root --json --help' ;;
        *:addresses) words='--name --json --help' ;;
        *:guard) words='--lift --help' ;;
        *:doctor) [[ $word != -* ]] || words='--json --help' ;;
      esac
      ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -o default -F _rdmashim rdmashim
