//! How long pods have after a notice: two minutes for a spot interruption, and no time at all once
//! the instance has stopped.

use joiner_model::interruption::{Notice, NoticeKind};
use joiner_model::{SignedDuration, Timestamp};

use crate::interruption_record::End;
use crate::time::{later, seconds};

/// EC2 gives this much notice of a spot interruption, or of the interruption of a capacity
/// reservation.
const INTERRUPTION_NOTICE: SignedDuration = seconds(120);

/// Returns when the instance's pods must be gone, if the notice says that the instance ends.
pub(super) fn end_of(notice: &Notice) -> Option<End> {
    let lead = match notice.kind {
        NoticeKind::Spot { hibernate: false } | NoticeKind::Reservation => INTERRUPTION_NOTICE,
        NoticeKind::Spot { .. }
        | NoticeKind::Stopped
        | NoticeKind::Terminated
        | NoticeKind::Impaired { .. } => seconds(0),
        _ => return None,
    };
    // Deadlines are stored in whole seconds.
    let deadline =
        Timestamp::from_second(later(notice.time, lead).as_second()).unwrap_or(notice.time);
    Some(End {
        deadline,
        certain: notice.kind == NoticeKind::Terminated,
    })
}
