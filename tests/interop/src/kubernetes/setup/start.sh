# Starts a cluster of one node. It runs in the private namespaces, in the folder of these files.
set -eu
. ./node.sh
ip address add 10.99.0.1/32 dev lo

echo interop,admin,admin,system:masters >tokens.csv
openssl ecparam -name prime256v1 -genkey -noout -out accounts.key

start etcd --data-dir /var/lib/etcd
# With no pod network the node is never ready, so it must not be tainted for that.
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates \
    --bind-address=127.0.0.1 --advertise-address=10.99.0.1 --endpoint-reconciler-type=none \
    --service-cluster-ip-range=10.98.0.0/24 --token-auth-file=tokens.csv \
    --authorization-mode=AlwaysAllow --allow-privileged --service-account-issuer=https://localhost \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --disable-admission-plugins=ServiceAccount,TaintNodesByCondition \
    --kubelet-preferred-address-types=InternalIP
