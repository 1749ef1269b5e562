//! The systemd user unit that runs `smpdc up` after every boot.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::unistd::{User, geteuid};

use crate::output;

pub fn install(file: &Path, daemon_variables: &[(&str, PathBuf)], starts_now: bool) -> Result<()> {
    let (folder, name) = (units_folder()?, unit_name(file));
    // The caller's path says which `python` the file means.
    let path = env::var_os("PATH").map(|path| ("PATH", PathBuf::from(path)));
    let variable = |(name, value): &(&str, PathBuf)| format!("Environment=\"{name}={}\"\n", escaped(value));
    let environment: String = daemon_variables.iter().chain(&path).map(variable).collect();
    // systemd refuses some characters in a program's path, and none in an argument. The colon turns `$` into text.
    let (program, file_word) = (escaped(env::current_exe()?), escaped(file));
    let unit = format!(
        r#"# Written by `smpdc up --at-boot`. `smpdc up --remove` deletes it.
[Unit]
Description=smpdc flows

[Service]
ExecStart=:/bin/sh -c 'exec "$@"' sh "{program}" up --wait "{file_word}"
{environment}SyslogIdentifier=smpdc-up
# The supervisor stops its flows in their own time, and restarts one that the kernel kills for its memory.
KillMode=mixed
TimeoutStopSec=infinity
OOMPolicy=continue
Restart=on-abnormal

[Install]
WantedBy=default.target
"#
    );
    let unit_file = folder.join(&name);
    let written = fs::create_dir_all(&folder).and_then(|()| fs::write(&unit_file, unit));
    written.with_context(|| format!("cannot write {unit_file:?}"))?;

    let user = User::from_uid(geteuid())?.context("this user has no name, which systemd needs")?.name;
    if !Path::new("/var/lib/systemd/linger").join(&user).exists() {
        run("loginctl", &["enable-linger", "--", &user]).with_context(|| {
            format!("your services would not start at boot; have an administrator run `loginctl enable-linger {user}`, and try again")
        })?;
    }
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", &name])?;
    // Nothing else flushes the unit and its link, and a crash is when they are wanted.
    nix::unistd::syncfs(fs::File::open(&folder)?)?;
    if starts_now {
        systemctl(&["start", &name])?;
    }
    let now = if starts_now { "run now" } else { "go on under their present supervisor" };
    output::print(format_args!(
        "the flows {now}, and start at every boot; `journalctl --user -u {name}` shows their output"
    ))
}

pub fn remove(file: &Path) -> Result<()> {
    let name = unit_name(file);
    let unit_file = units_folder()?.join(&name);
    ensure!(unit_file.exists(), "{file:?} is not run at boot; name the file that you gave to --at-boot");
    let disabled = systemctl(&["disable", "--now", &name]);
    fs::remove_file(&unit_file).with_context(|| format!("cannot remove {unit_file:?}"))?;
    disabled
        .and_then(|()| systemctl(&["daemon-reload"]))
        .context("the unit is removed, but its flows may still run")?;
    output::print("the flows are stopped, and no longer run at boot")
}

fn units_folder() -> Result<PathBuf> {
    let named = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let config = named.or_else(|| Some(env::home_dir()?.join(".config")));
    Ok(config.context("this user has no home directory")?.join("systemd/user"))
}

/// The same for every spelling of the file's folder, and also once the file is gone.
fn unit_name(file: &Path) -> String {
    let folder = file.parent().unwrap_or(file);
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let digest = blake3::hash(folder.join(file.file_name().unwrap_or_default()).as_os_str().as_bytes());
    let readable = folder.file_name().unwrap_or_default().to_string_lossy();
    let readable: String = readable.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    format!("smpdc-up-{readable}-{}.service", &digest.to_hex()[..8])
}

/// For use between double quotes.
fn escaped(text: impl AsRef<OsStr>) -> String {
    let escape = |&byte: &u8| match byte {
        b'%' => "%%".into(),
        b'"' | b'\\' | b'\'' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    text.as_ref().as_bytes().iter().map(escape).collect()
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    run("systemctl", &[&["--user"], arguments].concat())
        .context("cannot use your systemd user manager; log in directly, as su and sudo do not connect to it")
}

fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let ended =
        Command::new(program).args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        ended.status.success(),
        "{program}: {}",
        output::line(String::from_utf8_lossy(&ended.stderr).trim())
    );
    Ok(())
}
