//! `smpdc restore --domain`: sends a backup to the running daemon.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use protocol::{DomainRestore, FullName, RestoreOutcome, Restored};

use crate::global::Global;
use crate::{output, users};

pub const CONSEQUENCES: &str =
    "Every fence is dead, so roles must be acquired again. Unsettled effects count as possibly delivered.";

pub fn run(input: File, request: DomainRestore, global: &Global) -> Result<()> {
    // The connection stays, since a daemon that was started for this command stops once nobody uses it.
    let client = global.creating_client()?;
    let restored = send(input, UnixStream::from(client.call_for_descriptor(request)?.1?))?;
    let Restored { domain, time_ms, keys, decisions, effects, blobs, missing_blobs, former_grantees } =
        &restored;
    let domain = users::spell(&FullName::parse(domain, 0));
    output::show(global, &restored, || {
        format!(
            "Restored domain {domain} (keys: {keys}, decisions: {decisions}, effects: {effects}, blobs: {blobs}).\n\
             {CONSEQUENCES}\n"
        )
    })?;
    eprintln!(
        "smpdc: warning: it lacks what was committed after {}. Those commit keys can run again, and their effects can \
         be sent again.",
        output::time(*time_ms)
    );
    if !former_grantees.is_empty() {
        let names = former_grantees.iter().map(|uid| users::name(*uid)).join(", ");
        eprintln!(
            "smpdc: grants are not restored. These users had one: {names}. Use `smpdc grant {domain} USER …`."
        );
    }
    ensure!(*missing_blobs == 0, "the domain is back, but the backup lacks {missing_blobs} of its blobs");
    Ok(())
}

fn send(input: File, mut stream: UnixStream) -> Result<Restored> {
    let size = input.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    let bar = size.map_or_else(|| output::counter("bytes sent"), |_| output::progress_bar());
    size.into_iter().for_each(|bytes| bar.set_length(bytes));
    match io::copy(&mut BufReader::with_capacity(1 << 18, bar.wrap_read(input)), &mut stream) {
        // The daemon has refused it, and says why.
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
        copied => copied.and_then(|_| stream.shutdown(Shutdown::Write))?,
    }
    drop(bar);
    let (_spinner, mut line) = (output::spinner("checking and loading the domain"), String::new());
    _ = BufReader::new(stream).read_line(&mut line);
    let silence = "the daemon stopped first; `smpdc domain list` shows whether the domain is back, which is all or nothing";
    match serde_json::from_str(&line).ok().context(silence)? {
        RestoreOutcome::Result(restored) => Ok(restored),
        RestoreOutcome::Error { kind, message } => {
            Err(client::Error::refused(kind.because(output::line(&message))).into())
        }
    }
}
