#!/bin/bash
# A small Kubernetes cluster that knows nothing of rdmashim yet. node1 is also its control plane.
# The checks have written containerd's files.
# shellcheck disable=SC2154
set -e
# shellcheck source=/dev/null
. /run/vm-shell
number=${HOSTNAME#node}

in_memory /var/lib/{containerd,kubelet,etcd,cni} /var/log /root/.kube /etc/cni/net.d
ln -s "$conda"/bin/{kubectl,helm} /usr/local/bin
install -m 600 /dev/stdin /root/.kube/config <<END
clusters: [{name: test, cluster: {server: "https://node1", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: admin}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
END

# There is no kube-proxy. node1 has the address of the API's Service, and finds webhooks' pods itself.
cat >/etc/cni/net.d/pods.conf <<END
{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.244.$number.0/24"}}
END
[ ! -e /run/secondary.conf ] || cp /run/secondary.conf /etc/cni/net.d
ip route add "10.244.$((3 - number)).0/24" via "192.0.2.$((3 - number))"
if [ "$number" = 1 ]; then
  ip address add 10.96.0.1/32 dev lo
else
  ip route add 10.96.0.1 via 192.0.2.1
fi

if has_systemd; then
  systemctl daemon-reload
  systemctl start containerd
else
  # A stand-in for systemd, which these guests lack. It knows only containerd.
  install /dev/stdin /usr/local/bin/systemctl <<'END'
#!/bin/sh
case $* in
  show*KillMode*containerd) echo process ;;
  restart*containerd) ! rm /run/fail-once 2>/dev/null && kill "$(cat /run/containerd.pid)" ;;
  *) exit 1 ;;
esac
END
  # shellcheck disable=SC2016
  daemon containerd sh -c 'while :; do containerd & echo $! >/run/containerd.pid; wait; done'
fi

if [ "$number" = 1 ]; then
  unit etcd "$conda/bin/etcd" --data-dir /var/lib/etcd --heartbeat-interval 1000 \
    --election-timeout 5000
  echo 'admin,admin,1,system:masters' >/run/tokens
  cp "$files"/{certificate,key}.pem /run
  # By this certificate the API server proves itself to the servers that extend its API.
  certify=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650)
  "${certify[@]}" -subj /CN=proxy-ca -keyout /run/proxy-ca.key -out /run/proxy-ca.crt 2>/dev/null
  "${certify[@]}" -subj /CN=proxy -keyout /run/proxy.key -out /run/proxy.crt \
    -CA /run/proxy-ca.crt -CAkey /run/proxy-ca.key 2>/dev/null
  unit apiserver env GOGC=400 "$conda/bin/kube-apiserver" --etcd-servers http://127.0.0.1:2379 \
    --advertise-address 192.0.2.1 --secure-port 443 --service-cluster-ip-range 10.96.0.0/24 \
    --allow-privileged --authorization-mode RBAC --enable-aggregator-routing \
    --token-auth-file /run/tokens --tls-cert-file /run/certificate.pem \
    --tls-private-key-file /run/key.pem --service-account-issuer https://node1 \
    --service-account-key-file /run/certificate.pem \
    --service-account-signing-key-file /run/key.pem --enable-priority-and-fairness=false \
    --proxy-client-cert-file /run/proxy.crt --proxy-client-key-file /run/proxy.key \
    --requestheader-client-ca-file /run/proxy-ca.crt --requestheader-allowed-names proxy \
    --requestheader-username-headers X-Remote-User --requestheader-group-headers X-Remote-Group \
    --disable-admission-plugins TaintNodesByCondition
fi
for image in perftest rdmashim; do
  until ctr -n k8s.io images import "$files/$image.tar" >/dev/null 2>&1; do sleep 1; done
done
until python3 -IS -c 'import socket; socket.create_connection(("node1", 443))' 2>/dev/null &&
  kubectl get --raw /readyz >/dev/null 2>&1; do
  [ "$number" != 1 ] || pgrep -x kube-apiserver >/dev/null || { show_logs; exit 1; }
  sleep 10
done
if [ "$number" = 1 ]; then
  options=(--kubeconfig /root/.kube/config --leader-elect=false --secure-port 0)
  unit controllers "$conda/bin/kube-controller-manager" "${options[@]}" \
    --root-ca-file /run/certificate.pem --controllers \
    daemonset,deployment,replicaset,job,endpointslice,serviceaccount,root-ca-cert-publisher,garbagecollector,clusterrole-aggregation,persistentvolume-binder
  unit scheduler "$conda/bin/kube-scheduler" "${options[@]}"
fi

cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: $(has_systemd && echo systemd || echo cgroupfs)
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
tlsCertFile: $files/certificate.pem
tlsPrivateKeyFile: $files/key.pem
END
unit kubelet "$conda/bin/kubelet" --config /run/kubelet.yaml --kubeconfig /root/.kube/config \
  --node-ip "192.0.2.$number" --housekeeping-interval 60s
until [ -S /var/lib/kubelet/device-plugins/kubelet.sock ]; do sleep 1; done
unit plugin /usr/bin/python3 "$here/device_plugin.py"
