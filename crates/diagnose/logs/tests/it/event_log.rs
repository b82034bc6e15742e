//! Writes `.evtx` files as MS-EVEN6 describes them: chunks of records, each an instance of a
//! template.

use crate::logs::Entry;

const CHUNK: usize = 65_536;

struct Chunk(Vec<u8>);

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

impl Chunk {
    fn put(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn patch(&mut self, at: usize, value: usize) {
        self.0[at..at + 4].copy_from_slice(&(value as u32).to_le_bytes());
    }

    /// Writes an offset that points at the data right after it.
    fn inline(&mut self) -> &mut Self {
        self.put(&(self.0.len() as u32 + 4).to_le_bytes())
            .put(&[0; 4])
    }

    fn name(&mut self, name: &str) -> &mut Self {
        self.inline()
            .put(&[0, 0, name.len() as u8, 0])
            .put(&utf16(name))
            .put(&[0, 0])
    }

    fn open(&mut self, name: &str) -> &mut Self {
        self.put(&[0x01, 0xff, 0xff, 0, 0, 0, 0])
            .name(name)
            .put(&[0x02])
    }

    /// `<Event><System><Provider Name="%0"/></System><EventData><Data>%1</Data></EventData></Event>`
    fn template(&mut self) {
        self.put(&[0x0c, 1, 1, 0, 0, 0])
            .inline()
            .put(&[7; 16])
            .put(&[0; 4]);
        let start = self.0.len();
        self.put(&[0x0f, 1, 1, 0]).open("Event").open("System");
        self.put(&[0x41, 0xff, 0xff, 0, 0, 0, 0])
            .name("Provider")
            .put(&[0, 0, 0, 0, 0x06])
            .name("Name");
        self.put(&[0x0d, 0, 0, 0x01, 0x03, 0x04])
            .open("EventData")
            .open("Data");
        self.put(&[0x0d, 1, 0, 0x01, 0x04, 0x04, 0x04, 0x00]);
        self.patch(start - 4, self.0.len() - start);
    }

    fn record(&mut self, id: u64, entry: &Entry) {
        let start = self.0.len();
        let ticks_since_1601 = (entry.time().as_second() + 11_644_473_600) * 10_000_000;
        self.put(b"**\0\0\0\0\0\0")
            .put(&id.to_le_bytes())
            .put(&ticks_since_1601.to_le_bytes())
            .put(&[0x0f, 1, 1, 0]);
        self.template();
        let values = [utf16(&entry.program), utf16(&entry.message)];
        self.put(&[2, 0, 0, 0]);
        for value in &values {
            self.put(&(value.len() as u16).to_le_bytes())
                .put(&[0x01, 0]);
        }
        self.put(&values.concat()).put(&[0; 5]);
        let end = self.0.len();
        self.patch(start + 4, end - start);
        self.patch(end - 4, end - start);
        for (at, value) in [(16, id as usize), (32, id as usize), (44, start), (48, end)] {
            self.patch(at, value);
        }
    }
}

pub fn event_log(entries: &[Entry]) -> Vec<u8> {
    let mut file = b"ElfFile\0".to_vec();
    file.resize(4096, 0);
    let numbered: Vec<_> = (1..).zip(entries).collect();
    for records in numbered.chunks(40) {
        let mut chunk = Chunk(b"ElfChnk\0".to_vec());
        chunk.0.resize(512, 0);
        for (at, value) in [
            (8, records[0].0 as usize),
            (24, records[0].0 as usize),
            (40, 128),
        ] {
            chunk.patch(at, value);
        }
        records
            .iter()
            .for_each(|(id, entry)| chunk.record(*id, entry));
        assert!(chunk.0.len() <= CHUNK);
        chunk.0.resize(CHUNK, 0);
        file.extend(chunk.0);
    }
    file.resize(file.len() + CHUNK, 0);
    file
}
