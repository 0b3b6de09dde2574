# All that the suite changes in the chart, for every group of checks.
api: dra
image: {repository: localhost/hostler}
# There is no pod network.
hostNetwork: true
command: [sh, /host/var/lib/cluster/daemon.sh]
