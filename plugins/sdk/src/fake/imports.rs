//! The host's imports, with the signatures of the generated ones, answered by the fake machine.

pub mod files {
    use crate::fake::STATE;
    use crate::fake::tree::{Item, Tree};
    use crate::files::{Cause, DeviceNumber};

    pub fn read(path: &str) -> Result<Vec<u8>, Cause> {
        visit(path, |_, _, item| match item {
            Item::File(bytes) => Ok(bytes.clone()),
            Item::Unreadable(cause) => Err(cause.clone()),
            _ => Err(Cause::Failed("it is not a regular file".into())),
        })
    }

    pub fn list(path: &str) -> Result<Vec<String>, Cause> {
        visit(path, |tree, path, item| match item {
            Item::Folder => Ok(tree.names_in(path)),
            Item::Unreadable(cause) => Err(cause.clone()),
            _ => Err(Cause::NotFound),
        })
    }

    pub fn resolve(path: &str) -> Result<String, Cause> {
        visit(path, |_, path, _| Ok(path.into()))
    }

    pub fn stat(path: &str) -> Result<DeviceNumber, Cause> {
        visit(path, |_, _, item| match item {
            Item::Node(number) => Ok(*number),
            _ => Err(Cause::Failed("it is not a character device".into())),
        })
    }

    fn visit<T>(
        path: &str,
        look: impl FnOnce(&Tree, &str, &Item) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        // No grant allows these, so a test must not pass with them.
        if !path.starts_with('/') || path.split('/').any(|name| name == "..") {
            return Err(Cause::Denied);
        }
        STATE.with_borrow(|state| {
            let path = state.tree.follow(path)?;
            look(&state.tree, &path, state.tree.get(&path).ok_or(Cause::NotFound)?)
        })
    }
}

pub mod nvml {
    use crate::fake::STATE;
    use crate::nvml::{Error, Snapshot};

    /// What NVIDIA's management library last said.
    pub fn latest() -> Result<Snapshot, Error> {
        let absent = || Err(Error::Absent("the fake machine has no NVML".into()));
        STATE.with_borrow(|state| state.nvml.clone()).unwrap_or_else(absent)
    }
}

pub mod programs {
    use crate::fake::STATE;
    use crate::programs::{Cause, Output};

    pub fn run(name: &str, arguments: &[String]) -> Result<Output, Cause> {
        let call = (name.to_owned(), arguments.to_vec());
        let outcome = STATE.with_borrow_mut(|state| {
            state.ran.push(call.clone());
            state.programs.get(&call).cloned()
        });
        let absent = format!("the fake machine has no program {name} for {arguments:?}");
        outcome.unwrap_or(Err(Cause::NotFound(absent)))
    }
}

pub mod log {
    use crate::fake::STATE;
    use crate::log::Level;

    pub fn write(level: Level, message: &str) {
        STATE.with_borrow_mut(|state| state.log.push((level, message.into())));
    }
}

pub mod settings {
    use crate::Attribute;
    use crate::fake::STATE;

    /// The plugin's own table in the configuration. Nested keys are joined by dots.
    pub fn all() -> Vec<Attribute> {
        STATE.with_borrow(|state| state.settings.clone())
    }
}
