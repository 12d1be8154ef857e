use std::io::{IsTerminal, Write};
use std::sync::Arc;

use clap::{Parser, Subcommand};
use pulumi_provider::serve_provider;
use pulumi_resource_libvirt::{
    Discover, Doctor, LibvirtProvider, WATCHDOG_COMMAND, build_schema, disable_prompts, kill_process_group_on_exit,
    run_snapshot_watchdog,
};

/// A Pulumi provider for libvirt and KVM. Pulumi starts it; the commands below are for manual use.
///
/// Without arguments it prints a port and waits for Pulumi to attach (PULUMI_DEBUG_PROVIDERS=libvirt:PORT).
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// The address of the Pulumi engine, which Pulumi itself passes.
    #[arg(value_parser = parse_engine_address)]
    engine: Option<String>,

    // With `--logflow`, the engine passes its logging options. They are ignored: the engine filters the debug log.
    #[arg(long, hide = true)]
    logtostderr: bool,
    #[arg(long, hide = true)]
    logflow: bool,
    #[arg(short, hide = true)]
    verbosity: Option<String>,
    #[arg(long, hide = true)]
    tracing: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Check a hypervisor and the connection to it, and report how to fix each problem.
    Doctor(Doctor),
    /// Print the package's schema.
    Schema,
    /// Print a file for `pulumi import --file` with a hypervisor's pools, volumes, networks, domains and snapshots.
    Discover(Discover),
    #[command(name = WATCHDOG_COMMAND, hide = true)]
    SnapshotWatchdog,
}

/// A mistyped command would otherwise start a server, and seem to hang.
fn parse_engine_address(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':').map(|(_, port)| port.parse::<u16>()) {
        Some(Ok(_)) => Ok(text.to_owned()),
        _ => Err("it is neither HOST:PORT nor one of the commands `doctor`, `discover` and `schema`"),
    }
}

/// Pulumi's secrets, which the ssh that libvirt starts would otherwise inherit.
const SECRET_VARIABLES: [&str; 3] = ["PULUMI_CONFIG", "PULUMI_CONFIG_PASSPHRASE", "PULUMI_ACCESS_TOKEN"];

fn main() -> ! {
    let result = run_command().inspect_err(|error| eprintln!("Error: {error:?}"));
    // `exit` would run the destructors of libvirt's dependencies, which free what other threads still use.
    #[allow(unsafe_code)]
    // SAFETY: the call has no precondition. Standard output is line-buffered, so nothing is left to flush.
    unsafe {
        libc::_exit(result.is_err().into())
    }
}

fn run_command() -> anyhow::Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: no other thread exists yet.
    unsafe {
        for name in SECRET_VARIABLES {
            std::env::remove_var(name);
        }
        disable_prompts();
        // Each glibc malloc arena retains its peak allocation, and each download thread would get its own arena.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
    let arguments = Arguments::parse();
    match arguments.command {
        Some(Command::Doctor(doctor)) => doctor.run_checks(&mut std::io::stdout()),
        Some(Command::Schema) => Ok(writeln!(std::io::stdout(), "{:#}", build_schema())?),
        Some(Command::Discover(discover)) => {
            Ok(writeln!(std::io::stdout(), "{:#}", discover.build_import_file(|note| eprintln!("{note}"))?)?)
        }
        Some(Command::SnapshotWatchdog) => run_snapshot_watchdog(),
        None => {
            // If it was started manually, its process group may be a shell pipeline's.
            if arguments.engine.is_some() {
                kill_process_group_on_exit();
            } else if std::io::stderr().is_terminal() {
                eprintln!("Waiting for Pulumi to attach to the port below. For other uses, see --help.");
            }
            serve_provider(Arc::new(LibvirtProvider::default()), arguments.engine.as_deref())
        }
    }
}
