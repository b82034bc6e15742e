//! Running under the Windows service manager.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use joiner_agent::args::RunArgs;
use joiner_agent::exit::Exit;
use tokio_util::sync::CancellationToken;
use windows_service::service::{
    ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceState, ServiceStatus, ServiceType,
};
use windows_service::service_control_handler::{self, ServiceControlHandlerResult};
use windows_service::{define_windows_service, service_dispatcher};

const NAME: &str = "joiner-agent";

/// The arguments are kept here, because the service manager calls a plain function.
static ARGS: OnceLock<RunArgs> = OnceLock::new();

define_windows_service!(entry, service_main);

pub fn start(args: RunArgs) -> anyhow::Result<Exit> {
    ARGS.get_or_init(|| args);
    service_dispatcher::start(NAME, entry)
        .context("--windows-service works only under the service manager")?;
    Ok(Exit::Success)
}

fn service_main(_: Vec<OsString>) {
    if let Some(Err(error)) = ARGS.get().map(serve) {
        tracing::error!("cannot talk to the service manager: {error}");
    }
}

fn serve(args: &RunArgs) -> windows_service::Result<()> {
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    let manager = service_control_handler::register(NAME, move |control| match control {
        ServiceControl::Stop | ServiceControl::Preshutdown => {
            stopper.cancel();
            ServiceControlHandlerResult::NoError
        }
        ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
        _ => ServiceControlHandlerResult::NotImplemented,
    })?;
    // The agent stops at pre-shutdown, which comes while the network is still up.
    let controls = ServiceControlAccept::STOP | ServiceControlAccept::PRESHUTDOWN;
    manager.set_service_status(status(ServiceState::Running, controls, Exit::Success))?;
    let exit = crate::run(args, stop).unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        Exit::BadInput
    });
    manager.set_service_status(status(
        ServiceState::Stopped,
        ServiceControlAccept::empty(),
        exit,
    ))
}

fn status(
    current_state: ServiceState,
    controls_accepted: ServiceControlAccept,
    exit: Exit,
) -> ServiceStatus {
    ServiceStatus {
        service_type: ServiceType::OWN_PROCESS,
        current_state,
        controls_accepted,
        exit_code: if exit == Exit::Success {
            ServiceExitCode::Win32(0)
        } else {
            ServiceExitCode::ServiceSpecific(exit as u32)
        },
        checkpoint: 0,
        wait_hint: Duration::ZERO,
        process_id: None,
    }
}
