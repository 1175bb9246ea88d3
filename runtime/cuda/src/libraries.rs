//! Finding NVRTC and NCCL. NVIDIA's wheels, which PyTorch depends on, are on no library path.

use std::path::PathBuf;

use libloading::Library;
use parking_lot::Mutex;

static PACKAGE_FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Names the folders that have Python's packages.
pub fn look_in(folders: Vec<PathBuf>) {
    *PACKAGE_FOLDERS.lock() = folders;
}

/// The first of `files` that is loaded already or on the library path, or else in `nvidia/*/lib`.
pub(crate) fn load(files: &[&str]) -> Option<Library> {
    let wheels =
        |folder: &PathBuf| std::fs::read_dir(folder.join("nvidia")).into_iter().flatten().flatten();
    let wheels: Vec<_> =
        PACKAGE_FOLDERS.lock().iter().flat_map(wheels).map(|it| it.path().join("lib")).collect();
    let folders = std::iter::once(PathBuf::new()).chain(wheels);
    let mut paths = folders.flat_map(|folder| files.iter().map(move |file| folder.join(file)));
    // SAFETY: loading one of NVIDIA's libraries runs only its initialisers.
    paths.find_map(|path| unsafe { Library::new(path) }.ok())
}
