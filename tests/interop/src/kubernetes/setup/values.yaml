# All that the suite changes in the chart, for every group of checks.
image: {repository: localhost/hostler}
# There is no pod network.
hostNetwork: true
# A simulation's state would go to a folder of another name.
extraArgs: [--state-dir=/var/lib/hostler, --simulate=dgx1-v100]
