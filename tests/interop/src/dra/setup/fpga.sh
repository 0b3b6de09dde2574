# Makes a simulated node with one FPGA board. Its `aocl` records the images that it loads.
set -eu
mkdir -p /var/lib/hostler/fpga
cd /var/lib/hostler/fpga
pci=0000:30:00.0
driver=aclpci_nalla_pcie
function=devices/pci0000:00/$pci
mkdir -p bin images sys/$function sys/class/$driver/aclnalla_pcie0 sys/bus/pci/devices sys/bus/pci/drivers/$driver
echo 246:0 >sys/class/$driver/aclnalla_pcie0/dev
ln -s ../../../$function sys/bus/pci/devices/$pci
ln -s ../../../../$function sys/bus/pci/drivers/$driver/$pci
touch images/fft.aocx programmed

cat >bin/aocl <<'END'
#!/bin/sh
if [ "$1" = program ]; then
    echo "$2 ${3##*/}" >>/var/lib/hostler/fpga/programmed
    echo 'Program succeed. '
    exit
fi
echo '---------- acl0 ----------
Phys Dev Name  Status   Information
aclnalla_pcie0Passed   nalla_pcie (aclnalla_pcie0)
        PCIe dev_id = 2494, bus:slot.func = 30:00.00, Gen3 x8
DIAGNOSTIC_PASSED'
END
chmod +x bin/aocl
echo "plugins.fpga.programs.aocl.folders.images = '$PWD/images'" >/etc/hostler/conf.d/fpga.toml
echo "--simulate=$PWD --run-programs" >/run/hardware
