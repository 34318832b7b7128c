//! Sizes as people type them.

use bytesize::ByteSize;

use crate::error::{Error, Result};

/// Reads a size in bytes: `4096`, `12GiB`, `1.5 gb`, `512M`.
///
/// Letter case and spaces do not matter. `KiB` to `PiB` are powers of 1,024; `kB` to `PB`, with or
/// without the `B`, are powers of 1,000.
///
/// # Errors
///
/// [`Error::Config`] if the text is no size, or the size exceeds `isize::MAX`. A comma is refused,
/// since `1,500 MB` means different things in different countries.
///
/// ```
/// assert_eq!(stratapool::parse_size("8 GiB"), Ok(8 << 30));
/// assert_eq!(stratapool::parse_size("1.5mb"), Ok(1_500_000));
/// assert!(stratapool::parse_size("lots").is_err());
/// ```
pub fn parse_size(text: &str) -> Result<usize> {
    let refuse = |why| Error::Config(format!("{text:?} is not a size: {why}").into());
    let bare = text.trim().replace('_', "");
    if bare.contains(',') {
        return Err(refuse("a comma is ambiguous; write 1500MB or 1.5GB"));
    }
    let bytes = whole_bytes(&bare)
        .ok_or_else(|| refuse("write a number of bytes, or a number and a unit, as in 8GiB"))?;
    if bytes > isize::MAX as u64 {
        return Err(refuse("it is too large"));
    }
    Ok(bytes as usize)
}

/// `ByteSize` takes a fraction through `f64`, in which 4.1 MB is a byte short. So this works the
/// decimals out itself.
fn whole_bytes(text: &str) -> Option<u64> {
    let parse = |text: &str| text.parse().ok().map(|ByteSize(bytes)| bytes);
    let roughly = parse(text)?;
    let Some((integer, rest)) = text.split_once('.') else { return Some(roughly) };
    let (decimals, unit) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    let one = parse(&format!("1{unit}"))?;
    let digits = decimals.bytes().rev().map(|digit| u64::from(digit - b'0'));
    let fraction = digits.fold(0, |below, digit| (digit * one + below) / 10);
    Some(parse(&format!("0{integer}{unit}"))?.saturating_add(fraction))
}

/// Reads a size, or a percentage of `whole`.
pub(crate) fn parse_share(text: &str, whole: usize) -> Result<usize> {
    let Some(percent) = text.trim().strip_suffix('%') else { return parse_size(text) };
    match percent.trim_end().parse::<f64>() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => {
            Ok((whole as f64 * percent / 100.0).round() as usize)
        }
        _ => Err(Error::Config(format!("{text:?} is not a percentage from 0 to 100").into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for (text, bytes) in [
            ("0", 0),
            ("13053261360", 13_053_261_360),
            ("1_000_000", 1_000_000),
            ("8GiB", 8 << 30),
            (" 8 gib\r\n", 8 << 30),
            ("8Gi", 8 << 30),
            ("8 gb", 8_000_000_000),
            ("512M", 512_000_000),
            ("1.5KiB", 1536),
            ("4.1MB", 4_100_000),
            ("2.3e", 2_300_000_000_000_000_000),
            (".5 KiB", 512),
            ("1.99999999999999999999kB", 1999),
            ("100 B", 100),
            ("50%", 500),
            ("12.5 %", 125),
            ("32.3%", 323),
        ] {
            assert_eq!(parse_share(text, 1000), Ok(bytes), "{text:?}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused_by_name() {
        let huge = "99999999999999999999999";
        for text in
            ["", "GiB", "-1", "1,5GB", "8 gigs", "1.5", "1.2.3MB", "NaN", "101%", "-1%", "%"]
                .into_iter()
                .chain([huge, "18446744073709551615", "9999999PiB"])
        {
            let message = parse_share(text, 1000).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{text:?} is not a")), "{message}");
        }
    }
}
