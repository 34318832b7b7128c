//! Any text is a size of just the value that it spells, or is refused by name.
#![no_main]

use stratapool::parse_size;

/// The whole bytes in text that was accepted, unless it has too many digits to work out here.
fn spelled(text: &str) -> Option<u128> {
    let digits = |text: &str| text.replace(|c: char| !c.is_ascii_digit(), "");
    let letters = text.to_ascii_lowercase();
    let power = letters.chars().find_map(|c| "kmgtpe".find(c)).map_or(0, |place| place + 1);
    let unit = if letters.contains('i') { 1024_u128 } else { 1000 }.pow(power as u32);
    let decimals = text.split_once('.').map_or(0, |(_, fraction)| digits(fraction).len());
    let scaled = digits(text).parse::<u128>().ok()?.checked_mul(unit)?;
    Some(scaled / 10_u128.checked_pow(decimals as u32)?)
}

libfuzzer_sys::fuzz_target!(|text: &str| match parse_size(text) {
    Ok(bytes) => {
        assert!(isize::try_from(bytes).is_ok());
        assert!(spelled(text).is_none_or(|exact| exact == bytes as u128), "{text:?}: {bytes}");
        assert_eq!(parse_size(&bytes.to_string()), Ok(bytes));
        assert_eq!(parse_size(&format!(" {}\n", text.to_ascii_uppercase())), Ok(bytes));
    }
    Err(error) => assert!(error.to_string().starts_with(&format!("{text:?} is not a size"))),
});
