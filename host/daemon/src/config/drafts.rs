//! Decides which files `hostler config check` reads, and puts drafts in place of files in use.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use hostler_engine::Error;
use hostler_engine::files::require_protected_file;

use super::drop_ins::{self, MAIN_FILE};
use super::{ConfigFiles, Source};

/// The files that the operator has named. The others are those in use.
#[derive(Clone, Debug, Default)]
pub struct Drafts {
    /// A main file, unless it is in a folder of drop-ins.
    pub file: Option<PathBuf>,
    pub drop_in: Option<PathBuf>,
    /// The name that `drop_in` will have, if not its present one.
    pub name: Option<OsString>,
}

pub struct Assembly {
    pub files: ConfigFiles,
    /// The file that the operator asked about.
    pub subject: PathBuf,
    /// What would be wrong with a draft once it is in use.
    pub warnings: Vec<String>,
}

impl Drafts {
    /// `active` is the main file in use.
    pub fn assemble(self, active: &Path) -> Result<Assembly, Error> {
        let Self { file, drop_in, name } = self.sorted(active);
        let active_folder = drop_ins::folder_of(active);
        // A draft that has a `conf.d` of its own is a draft of the whole configuration.
        let own_folder = file.as_deref().and_then(drop_ins::folder_of).filter(|it| it.is_dir());
        let is_folder_in_use = own_folder
            .as_deref()
            .is_none_or(|own| active_folder.as_deref().is_some_and(|active| is_same(own, active)));
        let main = file.as_deref().map_or_else(|| Source::read_if_present(active), Source::read)?;
        let files = ConfigFiles::new(main, own_folder.or(active_folder));
        let subject = drop_in.as_ref().unwrap_or(&files.main.path).clone();
        let mut all = Assembly { files, subject, warnings: Vec::new() };

        let main = all.files.main.path.clone();
        if main.is_file() {
            all.judge(require_protected_file(&main).map(drop), is_same(&main, active))?;
        }
        let name = name.as_deref().map(Path::new).or(drop_in.as_deref()).and_then(Path::file_name);
        let mut is_draft_in_place = false;
        for file in all.files.list()? {
            if file.path.file_name() == name {
                is_draft_in_place = drop_in.as_deref().is_some_and(|it| is_same(it, &file.path));
                if !is_draft_in_place {
                    continue;
                }
                all.subject.clone_from(&file.path);
            }
            all.judge(file.require_protected(), is_folder_in_use)?;
            all.files.add(file.read()?)?;
        }
        if let Some(draft) = drop_in.as_deref().filter(|_| !is_draft_in_place) {
            all.add_draft(draft)?;
            if let Some(name) = name.filter(|name| !drop_ins::counts(name)) {
                all.warnings.push(format!(
                    "the daemon ignores a drop-in named {name:?}\n  \
                     help: the name must end in .toml, and must not begin with a dot"
                ));
            }
        }
        Ok(all)
    }

    /// Takes `file` for a drop-in if it is in the `conf.d` of a main file.
    fn sorted(self, active: &Path) -> Self {
        let file = self.file.as_deref().filter(|it| self.drop_in.is_none() && !is_same(it, active));
        let file = file.and_then(|file| std::path::absolute(file).ok());
        let Some(folder) = file.as_deref().and_then(Path::parent) else { return self };
        let owns = |main: &Path| drop_ins::folder_of(main).is_some_and(|it| is_same(&it, folder));
        let beside = folder.with_file_name(MAIN_FILE);
        if owns(active) {
            Self { file: None, drop_in: self.file, ..self }
        } else if beside.exists() && owns(&beside) {
            Self { file: Some(beside), drop_in: self.file, ..self }
        } else {
            self
        }
    }
}

impl Assembly {
    /// A draft may still get other permissions when it is put in place.
    fn judge(&mut self, protected: Result<(), Error>, is_in_use: bool) -> Result<(), Error> {
        match protected {
            Err(error @ Error::Unprotected { .. }) if !is_in_use => {
                let warning = error.to_string();
                if !self.warnings.contains(&warning) {
                    self.warnings.push(warning);
                }
                Ok(())
            }
            other => other,
        }
    }

    fn add_draft(&mut self, draft: &Path) -> Result<(), Error> {
        if self.files.folder.is_none() {
            let problem = "it can have no drop-in files\n  \
                           help: move it into a folder named hostler, and put them in conf.d there";
            return Err(self.files.main.error(None, problem));
        }
        self.files.add(Source::read(draft)?)?;
        if draft.is_file() {
            self.judge(require_protected_file(draft).map(drop), false)?;
        }
        Ok(())
    }
}

fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}
