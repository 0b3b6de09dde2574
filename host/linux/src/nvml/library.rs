//! The library as a file: its version when it will not start, and whether it has been replaced.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::{fs, mem};

/// The file that the loader chose.
pub struct Installed {
    path: PathBuf,
    identity: (u64, u64),
}

impl Installed {
    pub fn find(library: &Path) -> Option<Self> {
        let function = symbol(library, c"nvmlInit_v2")?;
        // SAFETY: the record is all pointers, which may be null.
        let mut info: libc::Dl_info = unsafe { mem::zeroed() };
        // SAFETY: the call only looks the address up, and fills the record.
        if unsafe { libc::dladdr(function.as_ptr(), &mut info) } == 0 || info.dli_fname.is_null() {
            return None;
        }
        // SAFETY: it is the loader's own string, and lasts as long as the library is loaded.
        let name = unsafe { CStr::from_ptr(info.dli_fname) };
        let path = PathBuf::from(OsStr::from_bytes(name.to_bytes()));
        Some(Self { identity: identity(&path)?, path })
    }

    pub fn is_replaced(&self) -> bool {
        identity(&self.path) != Some(self.identity)
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// The driver release that the library belongs to. Packages put it in the file's real name.
pub fn version(library: &Path) -> Option<String> {
    let named = || {
        let file = Installed::find(library)?.path.canonicalize().ok()?;
        let (_, version) = file.file_name()?.to_str()?.split_once(".so.")?;
        version.contains('.').then(|| version.to_owned())
    };
    named().or_else(|| own_version(library))
}

/// The library gives CUDA's major version and then the release, as in `12.535.104.05`.
fn own_version(library: &Path) -> Option<String> {
    type Call = unsafe extern "C" fn(*mut c_char, c_uint) -> c_uint;
    let function = symbol(library, c"nvmlSystemGetNVMLVersion")?;
    let mut text = [0u8; 80];
    // SAFETY: that is the function's signature, and it is told the buffer's size.
    let status = unsafe {
        mem::transmute::<NonNull<c_void>, Call>(function)(
            text.as_mut_ptr().cast(),
            text.len() as c_uint,
        )
    };
    let text = CStr::from_bytes_until_nul(&text).ok().filter(|_| status == 0)?.to_str().ok()?;
    Some(text.split_once('.')?.1.to_owned())
}

/// The library is never unloaded, so the address stays good.
fn symbol(library: &Path, name: &CStr) -> Option<NonNull<c_void>> {
    let library = CString::new(library.as_os_str().as_bytes()).ok()?;
    // SAFETY: this process exists to run that library, and has loaded it once already.
    let handle = NonNull::new(unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_LAZY) })?;
    // SAFETY: the handle is open, and the name ends in a zero.
    NonNull::new(unsafe { libc::dlsym(handle.as_ptr(), name.as_ptr()) })
}
