//! The plugin process: it prints its port, serves requests, and exits when the engine does.

use std::io::Write;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::Provider;
use crate::logging::{FLUSH_INTERVAL, LogBuffer};
use crate::proto::resource_provider_server::ResourceProviderServer;
use crate::service::{ProviderService, create_request_span};

/// The engine's own limit.
const MAX_MESSAGE_SIZE: usize = 400 << 20;
/// The engine kills a plugin five seconds after interrupting it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

/// Serves until interrupted. Without an `engine` address, an engine attaches later.
pub fn serve_provider(provider: Arc<dyn Provider>, engine: Option<&str>) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(run_server(provider, engine));
    runtime.shutdown_background();
    result
}

async fn run_server(provider: Arc<dyn Provider>, engine: Option<&str>) -> Result<()> {
    let log = LogBuffer::default();
    tracing::subscriber::set_global_default(log.create_subscriber())?;
    let service = Arc::new(ProviderService::new(provider, log));
    service.connect_engine(engine.unwrap_or_default())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sigterm = signal(SignalKind::terminate())?;
    let parent_pid = parent_id();

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
    writeln!(std::io::stdout(), "{}", incoming.local_addr()?.port())?;

    let grpc = ResourceProviderServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE_SIZE);
    let parent_exit = async {
        while parent_id() == parent_pid {
            sleep(Duration::from_secs(1)).await;
        }
    };
    let flush_periodically = async {
        loop {
            sleep(FLUSH_INTERVAL).await;
            service.flush_log().await;
        }
    };
    let server = Server::builder().trace_fn(|request| create_request_span(request.uri().path()));
    tokio::select! {
        result = server.serve_with_incoming(grpc, incoming) => result?,
        () = flush_periodically => {}
        _ = sigint.recv() => {}
        _ = sigterm.recv() => {}
        () = parent_exit, if engine.is_some() => {}
    }
    // An operation that outlasts `SHUTDOWN_TIMEOUT` is stuck, so the process exits without it.
    let _ = timeout(SHUTDOWN_TIMEOUT, service.shut_down()).await;
    Ok(())
}
