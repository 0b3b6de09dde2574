//! Slurm's lists and files, mutated. See `docs/contributors/fuzzing.md`.

use hostler_test_support::fuzz;

use crate::gres_conf::{self, Gres};
use crate::hostlist::{contains, expand};
use crate::numbering::numbered;

#[test]
fn host_list_contains_exactly_the_names_that_it_expands_to() {
    fuzz::run(&["gpu[01-04,07],login", "r[1-2]n[0-1]", "/dev/nvidia[0-7]"], |mutant| {
        let list = mutant.text();
        let Some(names) = expand(&list) else { return false };
        let others = ["gpu03", "gpu3", "gpu05", "r2n1", "r21n"];
        for name in names.first().into_iter().chain(names.last()).map(|it| &**it).chain(others) {
            assert_eq!(contains(&list, name), Some(names.iter().any(|it| it == name)), "{name}");
        }
        assert!(names.iter().all(|name| name.len() <= 255 && !name.contains('[')));
        true
    });
}

#[test]
fn gres_conf_gives_devices_that_have_files_or_an_error_at_a_line() {
    let files = [
        "NodeName=n[1-3] AutoDetect=off Name=gpu Type=a100 \\\n File = /dev/a[0-3] Cores=0-7 # a",
        "Name=gpu MultipleFiles=/dev/a0,/dev/b Links=-1,2\nName=nic File=/dev/c\n",
    ];
    fuzz::run(&files, |mutant| match gres_conf::parse(&mutant.text(), "n2") {
        Ok(devices) => devices.iter().all(|device| !device.files.is_empty()),
        Err(gres_conf::Error::Malformed(line, _) | gres_conf::Error::Include(line)) => {
            assert!(line <= mutant.last_line() + 1);
            false
        }
        Err(_) => false,
    });
}

#[test]
fn nodes_gres_never_numbers_a_device_twice() {
    let device = |(kind, file): (&str, &str)| Gres {
        kind: Some(kind.into()),
        files: vec![file.into()],
        ..Gres::default()
    };
    let listed = [("a100", "0"), ("t4", "1"), ("a100", "2")].map(device);
    fuzz::run(&["gpu:t4:1(S:0,2),nic:1,gpu:a100:2", "gpu:3", "gpu"], |mutant| {
        let order = numbered(&listed, &mutant.text());
        assert!(listed.iter().all(|device| order.iter().filter(|it| *it == device).count() <= 1));
        !order.is_empty()
    });
}
