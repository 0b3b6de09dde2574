use super::*;

/// `/h/hostler.toml`, and the drop-ins `a.toml`, `b.toml` and so on.
fn files(main: &str, drop_ins: &[&str]) -> ConfigFiles {
    let main = Source::new("/h/hostler.toml".as_ref(), main);
    let mut files = ConfigFiles::new(main, Some("/h/conf.d".into()));
    for (name, text) in ('a'..).zip(drop_ins) {
        files.add(Source::new(format!("/h/conf.d/{name}.toml").as_ref(), text)).unwrap();
    }
    files
}

fn error_of(main: &str, drop_ins: &[&str]) -> String {
    files(main, drop_ins).parse().unwrap_err().to_string()
}

#[test]
fn keys_mean_the_same_however_they_are_spread_over_files() {
    let parts = [
        "health.evict = true\nplugins.acme.grant = ['nvml']",
        "health = { interval = '1m' }\n[containers]",
        "[plugins.acme.settings]\nboards = [{ n = 1 }]\nsince = 2020-01-01",
        "plugins.acme.settings.deep.n = 2",
    ];
    let whole = "health = { evict = true, interval = '1m' }\ncontainers = {}\n[plugins.acme]\n\
                 grant = ['nvml']\nsettings = { boards = [{ n = 1 }], since = 2020-01-01, deep.n = 2 }";
    let whole = files(whole, &[]);
    for turn in 0..parts.len() {
        let mut parts = parts;
        parts.rotate_left(turn);
        let spread = files(parts[0], &parts[1..]);
        assert_eq!(spread.parse().unwrap(), whole.parse().unwrap());
        assert_eq!(spread.merged().unwrap(), whole.merged().unwrap());
        assert!(spread.differences(&whole).is_empty());
    }
    assert_eq!(files("", &parts).parse().unwrap(), whole.parse().unwrap());
}

#[test]
fn key_with_two_values_names_both_files_and_lines_but_no_value() {
    for (earlier, later, key) in [
        ("admin-group = 'secret'", "admin-group = 'b'", "admin-group"),
        ("health.evict = true", "health = { evict = false }", "health.evict"),
        ("plugins.p.grant = ['nvml']", "plugins.p.grant = ['secret']", "plugins.p.grant"),
        ("plugins.p.grant = []", "plugins.p.grant = ['nvml']", "plugins.p.grant"),
        ("plugins.p.settings.x = 1", "plugins.p.settings.x = 1.0", "plugins.p.settings.x"),
        ("plugins.p.settings.x = 1", "plugins.p.settings.x.y = 1", "plugins.p.settings.x"),
        ("plugins.p.settings.x.y = 1", "plugins.p.settings.x = 1", "plugins.p.settings.x"),
        ("notify.a.url = 'https://a/secret'", "notify.a.url = 'https://b/secret'", "notify.a.url"),
    ] {
        let (earlier, later) = (format!("\n{earlier}"), format!("\n\n{later}"));
        for (message, other) in [
            (error_of(&earlier, &["", &later]), "/h/hostler.toml"),
            (error_of("", &[&earlier, &later]), "/h/conf.d/a.toml"),
        ] {
            let expected =
                format!("/h/conf.d/b.toml, line 3: {key} has a different value in {other}, line 2");
            assert_eq!(message.lines().next(), Some(&*expected));
            assert!(!message.contains("secret"), "{message}");
        }
    }
}

#[test]
fn same_value_twice_is_fine_in_any_spelling() {
    let digest = "ab".repeat(32);
    let pins =
        [format!("plugins.p.sha256 = '{digest}'"), format!("plugins.p.sha256 = ['{digest}']")];
    for (main, drop_in) in [
        ("plugins.p.grant = ['nvml']", "[plugins.p]\ngrant = [\n\"nvml\",\n]"),
        ("health.interval = '60s'", "health.interval = '1m'"),
        ("leases.per-user = 1_000", "leases.per-user = 0x3e8"),
        ("idle.exempt-users = [1000]", "idle.exempt-users = ['1000']"),
        ("queues.a.maximum = { gpu = 4 }", "queues.a.maximum = '[yarn.io/gpu=4]'"),
        ("state-dir = 'state'", "state-dir = '../state'"),
        ("state-dir = 'state'", "state-dir = '/h/state'"),
        (&pins[0], &pins[1]),
    ] {
        let both = files(main, &[drop_in, drop_in]).parse();
        assert_eq!(both.unwrap(), files(main, &[]).parse().unwrap(), "{main}");
    }
}

#[test]
fn relative_path_starts_at_the_file_that_sets_it() {
    let drop_in = "cache-dir = 'c'\nplugin-dir = '../p'\nnvml.library = 'x.so'";
    let config = files("state-dir = 's'", &[drop_in]).parse().unwrap();
    let paths = [config.state_dir, config.cache_dir, config.plugin_dir, config.nvml.library];
    assert_eq!(paths, ["/h/s", "/h/conf.d/c", "/h/p", "x.so"].map(|path| Some(path.into())));
    assert!(error_of("state-dir = 's'", &["state-dir = 's'"]).contains("has a different value"));
}

#[test]
fn every_kind_of_mistake_is_placed_in_its_own_file() {
    let others = "health.evict = true\nfence.exempt-users = []\nisolation.mode = 'advisory'";
    for (text, start) in [
        ("\n[health\n", "2: "),
        ("[health]\n\nevcit = true", "3: unknown key health.evcit"),
        ("[health]\n\nevict = 'yes'", "3: health.evict: invalid type"),
        ("[health]\r\n\r\ninterval = '1ms'", "3: health.interval: it must be between"),
        ("[fence]\ncgroups = [\n'a',\n'..',\n]", "4: fence.cgroups: \"..\" is not"),
        ("\nfence.mode = 'enforce'", "2: fence.mode: cannot put up"),
        ("\nstate-dir = '~/x'", "2: state-dir: only a shell"),
        ("\nhealth = 1", "2: health: it is one table"),
    ] {
        let message = error_of(others, &[others, text, others]);
        assert!(message.starts_with(&format!("/h/conf.d/b.toml, line {start}")), "{message}");
        let message = error_of(text, &[others]);
        assert!(message.starts_with(&format!("/h/hostler.toml, line {start}")), "{message}");
    }
}

#[test]
fn table_is_judged_whole_and_its_mistake_names_each_file() {
    files("notify.a.events = ['fault']", &["notify.a.program = '/p'"]).parse().unwrap();
    let message = error_of("", &["[notify.a]\nprogram = '/p'", "\n[notify.a]\nurl-file = '/u'"]);
    assert!(message.starts_with("/h/conf.d/a.toml, line 1: notify.a: give only one"), "{message}");
    assert!(message.ends_with("see also /h/conf.d/b.toml, line 2"), "{message}");
}

#[test]
fn places_tell_which_files_set_a_key_and_an_edit_is_checked_against_the_rest() {
    let files = files("[plugins.p]\nreplace-bundled = true", &["", "[plugins.p]\n\ngrant = []"]);
    let place = Place { file: "/h/conf.d/b.toml".into(), line: 3, is_drop_in: true };
    assert_eq!(files.places(&["plugins", "p", "grant"]), [place]);
    let of_table = files.places(&["plugins", "p"]);
    assert_eq!(Vec::from_iter(of_table.iter().map(|it| it.is_drop_in)), [false, true]);
    assert_eq!(files.places(&["plugins", "p", "sha256"]), []);

    let edit = |file: &str| files.check_edit(file.as_ref(), "plugins.p.grant = ['nvml']").is_ok();
    let edits = ["/h/hostler.toml", "/h/conf.d/b.toml", "/h/conf.d/new.toml"].map(edit);
    assert_eq!(edits, [false, true, false]);
}

#[test]
fn number_and_sizes_are_limited_for_all_files_together() {
    let add = |mut files: ConfigFiles| files.add(Source::new("z".as_ref(), "#")).unwrap_err();
    let error = add(files("", &[""; MAX_DROP_INS]));
    assert_eq!(error.to_string(), "z: there may be at most 256 drop-in files");
    let full = "#".repeat(1 << 20);
    let error = add(files(&full, &[&*full; 3]));
    assert_eq!(error.to_string(), "z: all files together may have at most 4 MiB");

    let long = format!("plugins.p.settings.{} = [{}]", "k".repeat(5000), "1,".repeat(1000));
    files(&long, &[]).parse().unwrap();
    assert!(error_of(&long, &[&long]).starts_with("/h/conf.d/a.toml: the full names"));
}
