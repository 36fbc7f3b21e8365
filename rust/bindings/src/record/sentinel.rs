//! A thread that never needs the GIL: it shows that a quiet process is alive, and sees that a signal still kills it.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use tracediff_core::journal::Record;

use super::signals;
use super::sink::Sink;

const TICK: Duration = Duration::from_millis(100);
/// How long Python's watchdog may take over the stack and the profile before a fatal signal has its way.
const GRACE: Duration = Duration::from_secs(3);

pub fn start(sink: Arc<Sink>) -> std::io::Result<()> {
    std::thread::Builder::new().name("tracediff".into()).spawn(move || watch(&sink)).map(drop)
}

pub fn record_signal(sink: &Sink) {
    if let Some(signal) = signals::take_noted() {
        sink.with(|writer| writer.write(&Record::Signal { at: writer.now(), signal }));
    }
}

fn watch(sink: &Sink) {
    let (mut progress, mut next_beat) = (0, Duration::ZERO);
    for tick in 0u64.. {
        sleep(TICK);
        record_signal(sink);
        if let Some(signal) = signals::fatal() {
            sleep(GRACE);
            return signals::die(signal);
        }
        let open = sink.with(|writer| {
            if progress != writer.progress_count() {
                (progress, next_beat) = (writer.progress_count(), Duration::from_secs(1));
            }
            let quiet = writer.quiet();
            if quiet >= next_beat {
                next_beat = quiet + (quiet / 8).clamp(Duration::from_millis(500), Duration::from_secs(5));
                writer.buffer(&Record::Alive { at: writer.now() });
            }
            writer.flush()
        });
        if tick % 100 == 10 {
            sink.check_file();
        }
        if open.is_none() {
            // With no one left to pay the debt, a signal must not be put off any more.
            if sink.has_failed() {
                signals::unhook();
                signals::fatal().into_iter().for_each(signals::die);
            }
            return;
        }
    }
}
