//! JSON numbers, exact at any size.

/// Up to this many zeros are written out when a number is used as text.
const MAX_PADDING: u64 = 400;
/// An exponent of more digits than this is far from anything that shifting its point can reach.
const SMALL_EXPONENT: usize = 18;

/// A number as sign, significant digits and a power of ten, which is never expanded.
pub struct Number<'a> {
    negative: bool,
    /// The significant digits from before and from after the point. Zero has none.
    digits: [&'a [u8]; 2],
    exponent: Exponent,
}

enum Exponent {
    Small(i64),
    /// In decimal, with its sign.
    Huge(Vec<u8>),
}

impl<'a> Number<'a> {
    /// Reads the number at the start of `text`, and returns it with the length of its spelling.
    #[inline(always)]
    pub fn parse(text: &'a [u8]) -> Option<(Self, usize)> {
        let negative = text.first() == Some(&b'-');
        let (whole, mut rest) = split_digits(&text[usize::from(negative)..])?;
        if whole.len() > 1 && whole[0] == b'0' {
            return None;
        }
        let (mut fraction, mut power, mut negative_power) = (&[][..], &[][..], false);
        if let [b'.', after @ ..] = rest {
            (fraction, rest) = split_digits(after)?;
        }
        if let [b'e' | b'E', after @ ..] = rest {
            negative_power = after.first() == Some(&b'-');
            let signed = matches!(after.first(), Some(b'+' | b'-'));
            (power, rest) = split_digits(&after[usize::from(signed)..])?;
        }

        let fraction = without_trailing_zeros(fraction);
        let (digits, shift) = match (whole, fraction) {
            (_, []) => {
                let digits = without_trailing_zeros(whole);
                ([digits, &[]], (whole.len() - digits.len()) as i64)
            }
            (b"0", _) => ([&[], without_leading_zeros(fraction)], -(fraction.len() as i64)),
            _ => ([whole, fraction], -(fraction.len() as i64)),
        };
        let zero = digits.iter().all(|digits| digits.is_empty());
        let number = Self {
            negative: negative && !zero,
            digits,
            exponent: match zero {
                true => Exponent::Small(0),
                false => Exponent::new(negative_power, without_leading_zeros(power), shift),
            },
        };
        Some((number, text.len() - rest.len()))
    }

    /// Appends the one spelling that all spellings of this number share, such as `-25e-1`.
    #[inline(always)]
    pub fn write_canonical(&self, out: &mut Vec<u8>) {
        if self.negative {
            out.push(b'-');
        }
        // Byte by byte, which for a few digits is faster than a call to `memcpy`.
        self.digits.iter().for_each(|digits| digits.iter().for_each(|&digit| out.push(digit)));
        let mut buffer = itoa::Buffer::new();
        let exponent = match &self.exponent {
            Exponent::Small(0) => return,
            Exponent::Small(exponent) => buffer.format(*exponent).as_bytes(),
            Exponent::Huge(exponent) => exponent,
        };
        out.push(b'e');
        exponent.iter().for_each(|&digit| out.push(digit));
    }

    /// The number as one would write it in a string: `5e3` is `5000`.
    pub fn to_text(&self) -> Vec<u8> {
        let mut text = Vec::new();
        let exponent = match self.exponent {
            Exponent::Small(exponent) if exponent.unsigned_abs() <= MAX_PADDING => exponent,
            _ => {
                self.write_canonical(&mut text);
                return text;
            }
        };
        let (digits, places) = (self.digits.concat(), exponent.unsigned_abs() as usize);
        let decimals = if exponent < 0 { places } else { 0 };
        text.extend(self.negative.then_some(b'-'));
        text.resize(text.len() + (decimals + 1).saturating_sub(digits.len()), b'0');
        text.extend(digits);
        match decimals {
            0 => text.resize(text.len() + places, b'0'),
            _ => text.insert(text.len() - decimals, b'.'),
        }
        text
    }
}

impl Exponent {
    fn new(negative: bool, digits: &[u8], shift: i64) -> Self {
        let value = |digit: u8| i64::from(digit - b'0');
        if digits.len() <= SMALL_EXPONENT {
            let size = digits.iter().fold(0, |sum, &digit| sum * 10 + value(digit));
            return Self::Small(if negative { -size } else { size } + shift);
        }
        // The shift is at most the body's length, so the sum keeps the exponent's sign.
        let mut sum = [b"0", digits].concat();
        let mut carry = if negative { -shift } else { shift };
        for digit in sum.iter_mut().rev() {
            carry += value(*digit);
            *digit = b'0' + carry.rem_euclid(10) as u8;
            carry = carry.div_euclid(10);
        }
        let sign = if negative { &b"-"[..] } else { b"" };
        Self::Huge([sign, without_leading_zeros(&sum)].concat())
    }
}

/// Splits after the leading digits, of which there must be one.
fn split_digits(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (end > 0).then(|| text.split_at(end))
}

fn without_leading_zeros(digits: &[u8]) -> &[u8] {
    &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..]
}

fn without_trailing_zeros(digits: &[u8]) -> &[u8] {
    let zeros = digits.iter().rev().take_while(|&&digit| digit == b'0');
    &digits[..digits.len() - zeros.count()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(spelling: &str) -> String {
        let (number, length) = Number::parse(spelling.as_bytes()).unwrap();
        assert_eq!(length, spelling.len());
        String::from_utf8(number.to_text()).unwrap()
    }

    #[test]
    fn every_spelling_gives_one_text() {
        for (expected, spellings) in [
            ("5000", "5000 5000.0 5e3 5E+3 0.5e4 50000e-1 5e003"),
            ("0", "0 -0 0.000 0e99 -0.0e-99999999999999999999999"),
            ("-0.025", "-0.025 -25e-3 -0.0250 -2.5e-2"),
            ("10.01", "10.01 1001e-2 1.001e1"),
            ("1e999", "1e999 10e998 0.1e1000"),
            ("1e1000000000000000000", "1e1000000000000000000 10e999999999999999999"),
            ("1e999999999999999999", "1e999999999999999999 0.1e1000000000000000000"),
            (
                "1e-100000000000000000000000",
                "0.1e-99999999999999999999999 10e-100000000000000000000001",
            ),
        ] {
            for spelling in spellings.split(' ') {
                assert_eq!(text(spelling), expected, "{spelling}");
            }
        }
    }

    #[test]
    fn what_json_forbids_is_not_a_number() {
        for text in ["", "-", "01", "1.", ".5", "1e", "1e+", "+1", "NaN"] {
            assert!(Number::parse(text.as_bytes()).is_none(), "{text}");
        }
    }
}
