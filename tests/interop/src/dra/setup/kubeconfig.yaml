apiVersion: v1
kind: Config
clusters:
  - name: guest
    cluster: {server: "https://10.98.0.1", insecure-skip-tls-verify: true}
users:
  - name: guest
    user: {token: TOKEN}
contexts:
  - name: guest
    context: {cluster: guest, user: guest}
current-context: guest
