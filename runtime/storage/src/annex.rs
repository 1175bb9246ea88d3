//! Annexes: folders of files that several pods write, and that several snapshots may need. Whoever
//! needs a file keeps its [`Entry`].

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::place::Place;
use crate::{Archive, Entry, Error};

const ANNEXES: &str = "tables";

impl Archive {
    /// The job's folder, which holds the annexes of the snapshot at `uri`.
    pub fn around(&self, uri: &str) -> Self {
        match uri.starts_with("s3://") {
            true => Self::new(uri.rsplitn(3, '/').last().unwrap_or(uri), &self.s3),
            false => Self::new(&format!("{uri}/../.."), &self.s3),
        }
    }

    pub fn open_annex(&self, annex: &str) -> Result<(), Error> {
        self.with(async |place| place.open_to_all(&format!("{ANNEXES}/{annex}")))
    }

    pub fn remove_annex(&self, annex: &str) -> Result<(), Error> {
        self.with(async |place| place.remove_folder(&format!("{ANNEXES}/{annex}")).await)
    }

    /// `file` is `ANNEX/NAME`.
    pub fn put(&self, file: &str, bytes: Bytes) -> Result<Entry, Error> {
        let entry = Entry::of(&bytes);
        self.with(async |place| place.write(&format!("{ANNEXES}/{file}"), bytes).await)
            .map(|()| entry)
    }

    pub fn get(&self, file: &str, entry: &Entry) -> Result<Bytes, Error> {
        self.with(async |place| {
            place.check_lens(ANNEXES, [(file, entry)]).await?;
            place.read_checked(&format!("{ANNEXES}/{file}"), entry).await
        })
    }

    /// Checks all that can be without reading the files.
    pub fn check<'a>(
        &self,
        files: impl IntoIterator<Item = (&'a str, &'a Entry)>,
    ) -> Result<(), Error> {
        self.with(async |place| place.check_lens(ANNEXES, files).await)
    }
}

pub(crate) async fn prune(place: &Place, needed: &BTreeSet<String>) -> Result<(), Error> {
    for annex in place.folders(ANNEXES).await?.into_iter().filter(|annex| !needed.contains(annex)) {
        place.remove_folder(&format!("{ANNEXES}/{annex}")).await?;
    }
    Ok(())
}
