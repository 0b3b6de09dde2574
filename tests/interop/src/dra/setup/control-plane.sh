# Starts the control plane on the first node, with the feature gates in $1.
set -eu
# With no kube-proxy, the API server listens on its service's address itself.
ip address add 10.98.0.1/32 dev lo
ip address add 10.99.0.1/32 dev lo

cat >tokens.csv <<END
admin,admin,admin,system:masters
one,system:node:one,one,system:nodes
two,system:node:two,two,system:nodes
END
openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
etcd --data-dir /var/lib/etcd >/var/log/etcd 2>&1 &

cat >api-server.flags <<END
--etcd-servers=http://127.0.0.1:2379 --cert-dir=$PWD/certificates
--bind-address=10.98.0.1 --secure-port=443 --advertise-address=10.99.0.1
--endpoint-reconciler-type=none --service-cluster-ip-range=10.98.0.0/24
--token-auth-file=$PWD/tokens.csv --authorization-mode=Node,RBAC --allow-privileged
--service-account-issuer=https://localhost --service-account-key-file=$PWD/accounts.key
--service-account-signing-key-file=$PWD/accounts.key
--enable-admission-plugins=NodeRestriction --disable-admission-plugins=TaintNodesByCondition
--kubelet-preferred-address-types=InternalIP
--audit-policy-file=$PWD/audit.yaml --audit-log-path=/var/log/audit
--feature-gates=$1 ${1:+--runtime-config=resource.k8s.io/v1alpha3=true}
END
