//! Builds the body of a PutTraceSegments request from segment documents.

use std::ops::Range;

use bytes::Bytes;

/// The X-Ray daemon sends batches of this size too.
const MAX_DOCUMENTS: usize = 50;
const FULL_BYTES: usize = 512 << 10;
const OPENING: &[u8] = br#"{"TraceSegmentDocuments":["#;

/// A batch that still takes documents.
#[derive(Default)]
pub struct BatchBuilder {
    body: Vec<u8>,
    documents: Vec<(u64, Range<usize>)>,
}

impl BatchBuilder {
    /// Adds a document, which must be escaped already as the content of a JSON string.
    pub fn push(&mut self, id: u64, document: &[u8]) {
        self.body
            .extend_from_slice(if self.body.is_empty() { OPENING } else { b"," });
        self.body.push(b'"');
        self.documents
            .push((id, self.body.len()..self.body.len() + document.len()));
        self.body.extend_from_slice(document);
        self.body.push(b'"');
    }

    /// Allocates room for a whole batch of documents of this size.
    pub fn reserve_for(&mut self, document_bytes: usize) {
        self.body
            .reserve(FULL_BYTES.min(document_bytes * MAX_DOCUMENTS));
    }

    pub fn is_full(&self) -> bool {
        self.documents.len() == MAX_DOCUMENTS || self.body.len() >= FULL_BYTES
    }

    pub fn finish(mut self) -> SegmentBatch {
        self.body.extend_from_slice(b"]}");
        SegmentBatch {
            body: self.body.into_boxed_slice().into(),
            documents: self.documents,
        }
    }
}

/// The body of one PutTraceSegments request.
pub struct SegmentBatch {
    pub body: Bytes,
    /// This has each document's id and its range in the body.
    documents: Vec<(u64, Range<usize>)>,
}

impl SegmentBatch {
    pub fn count(&self) -> usize {
        self.documents.len()
    }

    /// Returns a request with only the documents that have these ids.
    pub fn only(&self, ids: &[u64]) -> Self {
        let mut builder = BatchBuilder::default();
        for (id, place) in self.documents.iter().filter(|(id, _)| ids.contains(id)) {
            builder.push(*id, &self.body[place.clone()]);
        }
        builder.finish()
    }
}
