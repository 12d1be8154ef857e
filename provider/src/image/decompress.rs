//! Decompression. The format is detected from magic bytes, never from the file name.

use std::io::{self, BufReader, Read};

use liblzma::stream::{CONCATENATED, Stream};

use super::peek_prefix;

/// The compressor chooses the decoder's window size, up to gigabytes. This limit suffices for the highest presets.
const MAX_WINDOW_BITS: u32 = 27;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

impl Compression {
    pub fn from_header(header: &[u8]) -> Option<Self> {
        match header {
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            // The second pattern is a skippable frame, which parallel compressors write first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }
}

/// Each decoder reads `compressed` to its end, so that a verifier in that reader hashes every byte.
pub fn decompress_stream<'a>(
    compressed: impl Read + Send + 'a,
) -> io::Result<(Option<Compression>, Box<dyn Read + Send + 'a>)> {
    let (magic, compressed) = peek_prefix(compressed, 10)?;
    let (compression, compressed) = (Compression::from_header(&magic), BufReader::with_capacity(128 << 10, compressed));
    let decompressed: Box<dyn Read + Send> = match compression {
        Some(Compression::Gzip) => Box::new(flate2::bufread::MultiGzDecoder::new(compressed)),
        Some(Compression::Xz) => {
            let stream = Stream::new_stream_decoder((1 << MAX_WINDOW_BITS) + (1 << 20), CONCATENATED)?;
            Box::new(MemoryLimitedDecoder(liblzma::bufread::XzDecoder::new_stream(compressed, stream)))
        }
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::with_buffer(compressed)?;
            decoder.window_log_max(MAX_WINDOW_BITS)?;
            Box::new(MemoryLimitedDecoder(decoder))
        }
        Some(Compression::Bzip2) => Box::new(bzip2::bufread::MultiBzDecoder::new(compressed)),
        None => Box::new(compressed.into_inner()),
    };
    Ok((compression, decompressed))
}

/// Replaces a decoder's memory limit error with one that has advice.
struct MemoryLimitedDecoder<R>(R);

impl<R: Read> Read for MemoryLimitedDecoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            match ["memory limit", "too much memory"].iter().any(|fragment| error.to_string().contains(fragment)) {
                true => io::Error::other(
                    "decompressing it takes over 128 MiB of memory; set `source` to a decompressed copy",
                ),
                false => error,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(mut reader: impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes)
    }

    fn compress_in_each_format(content: &[u8]) -> [Vec<u8>; 4] {
        [
            read_all(flate2::read::GzEncoder::new(content, flate2::Compression::fast())),
            read_all(liblzma::read::XzEncoder::new(content, 0)),
            zstd::encode_all(content, 1),
            read_all(bzip2::read::BzEncoder::new(content, bzip2::Compression::fast())),
        ]
        .map(Result::unwrap)
    }

    struct FailingReader;

    impl Read for FailingReader {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("a wrong checksum"))
        }
    }

    #[test]
    fn each_format_decompresses_completely_or_fails() {
        let content = b"disk ".repeat(1000);
        for compressed in compress_in_each_format(&content) {
            let concatenated = compressed.repeat(2);
            assert_eq!(read_all(decompress_stream(&concatenated[..]).unwrap().1).unwrap(), content.repeat(2));
            assert!(
                read_all(decompress_stream(&compressed[..compressed.len() - 4]).unwrap().1).is_err(),
                "truncated input"
            );
            assert!(
                read_all(decompress_stream(compressed.chain(FailingReader)).unwrap().1).is_err(),
                "the end was not read"
            );
        }
        assert_eq!(read_all(decompress_stream(&content[..]).unwrap().1).unwrap(), content);
    }

    #[test]
    fn window_above_limit_is_rejected() {
        let build_zstd_frame = |bits: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (bits - 10) << 3, 9, 0, 0, b'x'];
        assert_eq!(read_all(decompress_stream(&build_zstd_frame(27)[..]).unwrap().1).unwrap(), b"x");

        // The header of the first block has the dictionary size and a CRC.
        let mut xz = read_all(liblzma::read::XzEncoder::new(&b"x"[..], 0)).unwrap();
        xz[16] = 36;
        let mut crc = flate2::Crc::new();
        crc.update(&xz[12..20]);
        xz[20..24].copy_from_slice(&crc.sum().to_le_bytes());
        for compressed in [&build_zstd_frame(28)[..], &xz] {
            let message = read_all(decompress_stream(compressed).unwrap().1).unwrap_err().to_string();
            assert!(message.contains("a decompressed copy"), "{message}");
        }
    }
}
