//! The private daemon's configuration, which copies only the operator's settings for finding
//! devices.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hostler_daemon::ConfigFiles;
use hostler_engine::settings::Paths;
use rustix::fs::{Access, access};
use toml_edit::{DocumentMut, Item, value};

/// No front end, port or queue is among these, so the private daemon has none.
const COPIED: [&str; 8] = [
    "discovery",
    "devices",
    "driver",
    "nvml",
    "isolation",
    "plugins",
    "only-pinned-plugins",
    "trusted-keys",
];
/// These are relative to the operator's file that sets them.
const PATHS: [[&str; 2]; 4] =
    [["discovery", "root"], ["driver", "root"], ["driver", "seen-at"], ["nvml", "library"]];
pub const PRIVATE_INTERVAL: Duration = Duration::from_millis(500);
const USUAL_INTERVAL: Duration = Duration::from_secs(5);

pub struct Config {
    document: DocumentMut,
    /// The time between two health checks of a daemon that uses the operator's file.
    pub installed_interval: Duration,
}

impl Config {
    pub fn derive(paths: &Paths) -> anyhow::Result<Self> {
        let files = ConfigFiles::checked(&paths.config)?;
        let mut document: DocumentMut = toml::to_string(&files.merged()?)?.parse()?;
        let interval = text_at(&document, ["health", "interval"]);
        let interval = interval.and_then(|text| hostler_core::duration::parse(text).ok());
        document.retain(|key, _| COPIED.contains(&key));
        for key @ [table, name] in PATHS {
            // A library's bare name is for the loader to look up.
            let is_path = |text: &&str| table != "nvml" || text.contains('/');
            if let Some(path) = text_at(&document, key).filter(is_path) {
                document[table][name] = path_value(&files.resolve(&key, path.as_ref()));
            }
        }
        // A cache is safe to share, but a daemon's state folder is its own.
        let is_shared = !paths.cache.starts_with(&paths.state)
            && access(&paths.cache, Access::WRITE_OK).is_ok();
        let or_own = |usable, theirs, own| if usable { path_value(theirs) } else { value(own) };
        document["state-dir"] = value("state");
        // A fence would outlive this daemon, and deny other people's work meanwhile.
        document["fence"]["mode"] = value("off");
        document["sharing"]["allow"] = value(true);
        document["cache-dir"] = or_own(is_shared, &paths.cache, "cache");
        document["plugin-dir"] = or_own(paths.plugins.is_dir(), &paths.plugins, "plugins");
        // A driver that was slow to start is found at the next discovery.
        document["discovery"]["interval"] = value("5s");
        document["health"]["interval"] = value(format!("{}ms", PRIVATE_INTERVAL.as_millis()));
        Ok(Self { document, installed_interval: interval.unwrap_or(USUAL_INTERVAL) })
    }

    pub fn text(&self) -> String {
        self.document.to_string()
    }

    pub fn path(&self, key: [&str; 2]) -> Option<PathBuf> {
        text_at(&self.document, key).map(PathBuf::from)
    }

    /// The folder that holds the node's `sys`, `proc` and `dev`.
    pub fn root(&self) -> PathBuf {
        self.path(["discovery", "root"]).unwrap_or("/".into())
    }
}

fn text_at<'a>(document: &'a DocumentMut, [table, name]: [&str; 2]) -> Option<&'a str> {
    document.get(table)?.get(name)?.as_str()
}

fn path_value(path: &Path) -> Item {
    value(&*path.to_string_lossy())
}

#[cfg(test)]
mod tests {
    use hostler_daemon::Options;

    use super::*;

    #[test]
    fn only_the_way_to_find_devices_is_taken_from_the_operator() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("hostler.toml");
        let text = "listen = '127.0.0.1:9477'\nstate-dir = 'theirs'\nhealth.interval = '1m'\n\
                    fence.mode = 'enforce'\ndiscovery.root = 'host'\nnvml.library = 'libnvml.so'\n\
                    [containers]\n[plugins.generic.settings]\npath = '/dev/apex_*'\n";
        std::fs::write(&file, text).unwrap();
        let drop_in = folder.path().join("conf.d/acme.toml");
        crate::atomic_write::replace(&drop_in, b"driver.root = 'd'\nplugins.acme.grant = ['nvml']")
            .unwrap();
        let options = Options { config: Some(file.clone()), ..Options::default() };
        let config = Config::derive(&hostler_daemon::paths(&options).unwrap()).unwrap();

        assert_eq!(text_at(&config.document, ["fence", "mode"]), Some("off"));
        assert_eq!(config.root(), folder.path().join("host"));
        assert_eq!(config.path(["nvml", "library"]), Some("libnvml.so".into()));
        assert_eq!(config.installed_interval, Duration::from_secs(60));
        assert_eq!(config.path(["driver", "root"]), Some(folder.path().join("conf.d/d")));
        assert_eq!(config.document["plugins"]["acme"]["grant"][0].as_str(), Some("nvml"));
        std::fs::remove_file(drop_in).unwrap();
        std::fs::write(&file, config.text()).unwrap();
        let private = ConfigFiles::checked(&file).unwrap().main_text().to_owned();
        assert!(private.contains("/dev/apex_*"), "{private}");
        for word in ["listen", "theirs", "enforce", "containers", "1m"] {
            assert!(!private.replace(&*folder.path().to_string_lossy(), "").contains(word));
        }
    }
}
