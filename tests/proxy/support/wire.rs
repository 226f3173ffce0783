//! HTTP/1.1 as it is on the wire, with nothing normalised.

use std::io::{
    BufRead, Read, {self},
};

/// Names and values in their order and letter case.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).first().copied()
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        let named = self.0.iter().filter(|(known, _)| known.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.as_str()).collect()
    }

    pub fn push(&mut self, name: &str, value: impl ToString) {
        self.0.push((name.into(), value.to_string()));
    }

    /// The lines, and the empty one that ends them.
    pub fn to_wire(&self) -> String {
        let lines = self.0.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        lines.collect::<String>() + "\r\n"
    }

    pub fn read(input: &mut impl BufRead) -> io::Result<Self> {
        let mut headers = Self::default();
        while let Some((name, value)) = read_line(input)?.split_once(':') {
            headers.push(name, value.trim());
        }
        Ok(headers)
    }
}

pub fn read_line(input: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    let line = line.strip_suffix(b"\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line).into_owned())
}

/// The body and the trailers. Fails if the body is cut off.
pub fn read_body(input: &mut impl BufRead, headers: &Headers) -> io::Result<(Vec<u8>, Headers)> {
    fn append(input: &mut impl BufRead, length: u64, body: &mut Vec<u8>) -> io::Result<()> {
        let read = input.take(length).read_to_end(body)?;
        (read as u64 == length).then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    let mut body = Vec::new();
    if headers.get("Transfer-Encoding").is_none() {
        let length = headers.get("Content-Length").map_or(0, |length| length.parse().unwrap());
        append(input, length, &mut body)?;
        return Ok((body, Headers::default()));
    }
    while let length @ 1.. = u64::from_str_radix(&read_line(input)?, 16).unwrap() {
        append(input, length, &mut body)?;
        read_line(input)?;
    }
    Ok((body, Headers::read(input)?))
}
