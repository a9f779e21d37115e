//! An etcd member's data directory. Its contents are set aside, never deleted.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;

/// What the directory holds, but for the `lost+found` of a disk of its own.
pub fn contents(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok(files::entries(directory)?.into_iter().filter(|path| !path.ends_with("lost+found")).collect())
}

/// Moves the contents to `DIRECTORY.aside-TIME`, which it returns; `None` if there were none.
/// The directory itself stays, since it may be a mount point. etcd must have stopped.
pub fn set_aside(directory: &Path) -> Result<Option<PathBuf>> {
    let contents = contents(directory)?;
    if contents.is_empty() {
        return Ok(None);
    }
    let mut aside = directory.components().as_path().as_os_str().to_owned();
    aside.push(format!(".aside-{}", files::timestamp()));
    let aside = files::unused_path(Path::new(&aside));
    // Exclusively, so that the data never goes to a directory of another owner.
    let created = fs::DirBuilder::new().mode(0o700).create(&aside);
    created.with_context(|| format!("cannot create the directory {}", aside.display()))?;
    for from in contents {
        let to = aside.join(from.file_name().unwrap_or_default());
        let moved = match fs::rename(&from, &to) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => copy_durably(&from, &to)
                .and_then(|()| files::remove_if_present(&from).map_err(std::io::Error::other)),
            other => other,
        };
        moved
            .and_then(|()| files::sync_parent(&to))
            .with_context(|| format!("cannot move {} to {}", from.display(), to.display()))?;
    }
    Ok(Some(aside))
}

fn copy_durably(from: &Path, to: &Path) -> std::io::Result<()> {
    if from.is_dir() {
        fs::create_dir(to)?;
        for entry in fs::read_dir(from)? {
            let name = entry?.file_name();
            copy_durably(&from.join(&name), &to.join(&name))?;
        }
    } else {
        fs::copy(from, to)?;
    }
    fs::File::open(to)?.sync_all()?;
    files::sync_parent(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_aside_keeps_the_data_and_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let data = root.path().join("etcd/");
        fs::create_dir_all(data.join("lost+found")).unwrap();
        assert_eq!(set_aside(&data).unwrap(), None);

        fs::create_dir(data.join("member")).unwrap();
        fs::write(data.join("member/db"), "data").unwrap();
        let aside = set_aside(&data).unwrap().unwrap();
        assert_eq!(aside.parent(), Some(root.path()));
        assert_eq!(fs::read_to_string(aside.join("member/db")).unwrap(), "data");
        assert_eq!(files::entries(&data).unwrap(), [data.join("lost+found")]);
    }
}
