# The .deb and the .rpm of a release. `cargo xtask dist` fills `root` and sets the variables.
name: hostler
arch: ${ARCH}
version: ${VERSION}
version_schema: none
maintainer: The Hostler project
license: Apache-2.0
section: admin
priority: optional
description: |
  node daemon that hands GPUs and other accelerators to jobs
  Hostler leases a machine's devices to people's jobs, to containers, and to
  Kubernetes, Slurm or YARN, and has the kernel keep each job to its own.
  Finding devices, judging their health and choosing among them is done by
  sandboxed WebAssembly plugins.
depends: ["${GLIBC}", "${LIBGCC}"]
recommends: [curl, ca-certificates]

contents:
  - { src: root/usr/bin/hostler, dst: /usr/bin/hostler }
  - { src: root/usr/lib/systemd/system/hostler.service, dst: /usr/lib/systemd/system/ }
  - { src: root/usr/lib/systemd/system/user@.service.d/hostler.conf, dst: /usr/lib/systemd/system/user@.service.d/ }
  - { src: root/etc/hostler/hostler.toml, dst: /etc/hostler/hostler.toml, type: config|noreplace }
  - { dst: /etc/hostler, type: dir }
  - { dst: /etc/hostler/conf.d, type: dir }
  - { dst: /etc/hostler/plugins, type: dir }
  - { src: root/usr/share/doc/hostler, dst: /usr/share/doc/hostler, type: tree }
  - { src: root/usr/share/man/man1/*, dst: /usr/share/man/man1/ }
  - { src: root/usr/share/bash-completion/completions/hostler, dst: /usr/share/bash-completion/completions/ }
  - { src: root/usr/share/fish/vendor_completions.d/hostler.fish, dst: /usr/share/fish/vendor_completions.d/ }
  - { src: root/usr/share/zsh/vendor-completions/_hostler, dst: /usr/share/zsh/vendor-completions/, packager: deb }
  - { src: root/usr/share/zsh/vendor-completions/_hostler, dst: /usr/share/zsh/site-functions/, packager: rpm }

deb:
  compression: zstd
rpm:
  compression: zstd
  # Otherwise the package would name the machine that built it.
  buildhost: localhost

overrides:
  deb:
    scripts:
      postinstall: packaging/debian/postinst
      preremove: packaging/debian/prerm
      postremove: packaging/debian/postrm
  rpm:
    scripts:
      postinstall: packaging/rpm/post
      preremove: packaging/rpm/preun
      postremove: packaging/rpm/postun
