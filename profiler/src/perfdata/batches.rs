//! Hands the batches of a reader on a thread of its own to their consumer.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, TryRecvError, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use super::order::Batch;
use super::stream::Summary;

/// The batches of a reader that has a thread of its own.
pub struct Batches {
    ready: Receiver<Batch>,
    next: Option<Batch>,
    used: Sender<Batch>,
    is_pipe: bool,
    reader: JoinHandle<Summary>,
}

/// The reader's end of [`Batches`].
pub(super) struct Feed {
    ready: SyncSender<Batch>,
    spares: Receiver<Batch>,
}

impl Feed {
    pub(super) fn with(self, mut next_batch: impl FnMut(Batch) -> Option<Batch>) {
        while next_batch(self.spares.try_recv().unwrap_or_default())
            .is_some_and(|batch| self.ready.send(batch).is_ok())
        {}
    }
}

impl Batches {
    pub(super) fn from_thread(is_pipe: bool, read: impl FnOnce(Feed) -> Summary + Send + 'static) -> Self {
        let ((sender, ready), (used, spares)) = (sync_channel(2), channel());
        let reader = std::thread::spawn(move || read(Feed { ready: sender, spares }));
        Self { ready, next: None, used, is_pipe, reader }
    }

    pub fn next(&mut self) -> Option<Batch> {
        self.next.take().or_else(|| self.ready.recv().ok())
    }

    /// Whether the next batch has yet to be written into the pipe.
    pub fn would_wait(&mut self) -> bool {
        self.next = self.next.take().or_else(|| self.ready.try_recv().ok());
        self.is_pipe && self.next.is_none()
    }

    /// Whether the next batch is still to come after so long a wait.
    pub fn is_pending(&mut self, patience: Duration) -> bool {
        match self.next.take().map_or_else(|| self.ready.recv_timeout(patience), Ok) {
            Ok(batch) => self.next = Some(batch),
            Err(error) => return error == RecvTimeoutError::Timeout,
        }
        false
    }

    pub fn give_back(&self, batch: Batch) {
        // The reader may be done.
        let _ = self.used.send(batch);
    }

    /// Before the end of a pipe, its writer may be silent for good, and is not waited for.
    pub fn finish(self) -> Summary {
        let is_unfinished = self.is_pipe && !matches!(self.ready.try_recv(), Err(TryRecvError::Disconnected));
        drop(self.ready);
        if is_unfinished {
            Summary::default()
        } else {
            self.reader.join().expect("the reader does not panic")
        }
    }
}
