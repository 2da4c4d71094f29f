#!/bin/bash
# A small Kubernetes cluster that knows nothing of rdmashim yet. node1 is also its control plane.
# shellcheck disable=SC2154
set -e
# shellcheck source=/dev/null
. /run/vm-shell

in_memory /var/lib/{containerd,kubelet,etcd,cni} /var/log /root/.kube /etc/cni/net.d
ln -s "$conda/bin/kubectl" /usr/local/bin
cat >/root/.kube/config <<END
clusters: [{name: test, cluster: {server: "https://node1:6443", insecure-skip-tls-verify: true}}]
users: [{name: admin, user: {token: admin}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
END

mkdir -p /etc/containerd
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/rdmashim-installer:latest"
cni.bin_dir = "/usr/lib/cni"
END
cat >/etc/cni/net.d/pods.conf <<END
{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods",
 "ipam": {"type": "host-local", "subnet": "203.0.113.0/24"}}
END
# A stand-in for systemd, which the guests lack. It knows only `systemctl restart containerd`, and
# fails the first time, which the installer must get over.
cat >/usr/local/bin/systemctl <<'END'
#!/bin/sh
[ -e /run/systemctl-failed ] || { touch /run/systemctl-failed; exit 1; }
[ "$*" = "restart containerd" ] && kill "$(cat /run/containerd.pid)"
END
chmod +x /usr/local/bin/systemctl
# shellcheck disable=SC2016
daemon containerd sh -c 'while :; do containerd & echo $! >/run/containerd.pid; wait; done'

if [ "$HOSTNAME" = node1 ]; then
  daemon etcd "$conda/bin/etcd" --data-dir /var/lib/etcd --heartbeat-interval 1000 \
    --election-timeout 5000
  echo 'admin,admin,1,system:masters' >/run/tokens
  daemon apiserver "$conda/bin/kube-apiserver" --etcd-servers http://127.0.0.1:2379 \
    --advertise-address 192.0.2.1 --service-cluster-ip-range 10.96.0.0/24 --allow-privileged \
    --token-auth-file /run/tokens --tls-cert-file "$files/certificate.pem" \
    --tls-private-key-file "$files/key.pem" --service-account-issuer https://node1 \
    --service-account-key-file "$files/certificate.pem" \
    --service-account-signing-key-file "$files/key.pem" --enable-priority-and-fairness=false \
    --disable-admission-plugins ServiceAccount,TaintNodesByCondition
fi
for image in perftest installer; do
  until ctr -n k8s.io images import "$files/$image.tar" >/dev/null 2>&1; do sleep 1; done
done
until kubectl get --raw /readyz >/dev/null 2>&1; do
  [ "$HOSTNAME" != node1 ] || pgrep -x kube-apiserver >/dev/null || { tail /run/log/*; exit 1; }
  sleep 10
done
if [ "$HOSTNAME" = node1 ]; then
  options=(--kubeconfig /root/.kube/config --leader-elect=false --secure-port 0)
  daemon controllers "$conda/bin/kube-controller-manager" "${options[@]}" \
    --controllers daemonset,job
  daemon scheduler "$conda/bin/kube-scheduler" "${options[@]}"
fi

cat >/run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 10Mi}
syncFrequency: 10s
configMapAndSecretChangeDetectionStrategy: Get
tlsCertFile: $files/certificate.pem
tlsPrivateKeyFile: $files/key.pem
END
daemon kubelet "$conda/bin/kubelet" --config /run/kubelet.yaml --kubeconfig /root/.kube/config \
  --node-ip "192.0.2.${HOSTNAME#node}" --housekeeping-interval 60s
until [ -S /var/lib/kubelet/device-plugins/kubelet.sock ]; do sleep 1; done
daemon plugin /usr/bin/python3 "$here/device_plugin.py"
