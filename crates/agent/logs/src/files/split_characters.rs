//! Keeps characters whole where a very long line is sent in pieces. A container runtime cuts a line
//! after a number of bytes, and so often inside a character.

use serde::{Deserialize, Serialize};

use super::line::Line;

/// For stdout and stderr, the first bytes of the character in which the last piece ended.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SplitCharacters([Vec<u8>; 2]);

impl SplitCharacters {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Vec::is_empty)
    }

    /// Moves an unfinished character from the end of one piece to the start of the next. Returns
    /// `None` for a whole line, which needs no mending.
    pub fn mend<'a>(&mut self, line: &'a Line) -> Option<Line<'a>> {
        let carried = &mut self.0[line.stream as usize];
        if carried.is_empty() && !line.partial {
            return None;
        }
        let mut text = std::mem::take(carried);
        text.extend_from_slice(&line.text);
        if line.partial {
            *carried = text.split_off(unfinished_from(&text));
        }
        Some(Line {
            time: line.time.as_ref().into(),
            text: text.into(),
            ..*line
        })
    }
}

/// Returns where an unfinished last character begins, or else the length of the text.
fn unfinished_from(text: &[u8]) -> usize {
    let is_unfinished = |at: &usize| {
        str::from_utf8(&text[*at..])
            .is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (text.len().saturating_sub(char::MAX_LEN_UTF8 - 1)..text.len())
        .find(is_unfinished)
        .unwrap_or(text.len())
}
