//! `trace.*`.

use protocol::ErrorKind::{BadState, Denied};
use protocol::TraceStop;
use protocol::{Capability, Empty, Error, TRACE_BYTES_DEFAULT, TraceRead, TraceStart, TraceStarted};

use crate::call::Call;
use crate::context::{Context, Handled, at_once};

/// A trace that is recording goes on, unless its size changes.
pub fn start_trace(cx: &mut Context, call: &Call, params: TraceStart) -> Handled {
    require_tracer(cx, call)?;
    let bytes = params.bytes.unwrap_or(TRACE_BYTES_DEFAULT);
    if let Some(trace_id) = cx.committer.tracer.0.resume(bytes, params.fault_injection_id.clone()) {
        return at_once(TraceStarted { trace_id });
    }
    cx.check_footprint(cx.committer.tracer.0.growth_for(bytes))?;
    let trace_id = cx.secrets.next().to_text();
    cx.committer.tracer.0.start(trace_id.clone(), bytes, params.fault_injection_id, cx.terms.roster);
    at_once(TraceStarted { trace_id })
}

pub fn stop_trace(cx: &mut Context, call: &Call, params: &TraceStop) -> Handled {
    require_tracer(cx, call)?;
    cx.committer.tracer.0.stop(params.discard);
    at_once(Empty {})
}

pub fn read_trace(cx: &Context, call: &Call, params: &TraceRead) -> Handled {
    cx.require(call, Capability::Compute)?;
    let settings = cx.settings();
    cx.once_stored(cx.committer.tracer.0.page_after(params.after, settings).ok_or_else(|| {
        BadState
            .because(format_args!("domain {} has no trace; `smpdc trace start` begins one", settings.name))
    })?)
}

/// A trace slows the domain and uses its creator's memory.
fn require_tracer(cx: &Context, call: &Call) -> Result<(), Error> {
    if cx.access(call.uid).is_administrator() {
        return Ok(());
    }
    Err(Denied.because("only a domain's creator and root may start and stop its trace"))
}
