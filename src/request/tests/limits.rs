//! The limits that the manual states for a body. At each one it is still read, and just past it not.

use super::{FORM, JSON, UPLOAD, message, reader, upload};
use crate::request::Operation;

const XML: &str = "text/xml";
const MIB: usize = 1 << 20;

/// `body` takes a size and one of two spellings.
#[track_caller]
fn assert_bytes_count_past(limit: usize, media_type: &str, body: impl Fn(usize, &str) -> String) {
    let read = reader("", media_type);
    let digest = |size, spelling| read(body(size, spelling).as_bytes()).digest;
    assert_eq!(digest(limit, ""), digest(limit, " "), "at {limit}");
    assert_ne!(digest(limit + 1, ""), digest(limit + 1, " "), "past {limit}");
}

fn numbered(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

#[test]
fn json_and_xml_have_128_levels() {
    assert_bytes_count_past(128, JSON, |n, space| "[".repeat(n) + space + &"]".repeat(n));
    assert_bytes_count_past(128, XML, |n, space| "<a>".repeat(n) + &"</a>".repeat(n) + space);
}

#[test]
fn multipart_has_three_levels() {
    // Only the innermost boundary is spelled in two ways.
    let nested = |levels: usize, spelling: &str| {
        let boundary = |level| format!("b{level}{}", "x".repeat(spelling.len() * (level / levels)));
        let innermost = format!("--{0}\r\n\r\nx\r\n--{0}--", boundary(levels));
        (1..levels).rev().fold(innermost, |inside, level| {
            let label = format!("Content-Type: multipart/mixed; boundary={}", boundary(level + 1));
            format!("--b{level}\r\n{label}\r\n\r\n{inside}\r\n--b{level}--")
        })
    };
    assert_bytes_count_past(3, "multipart/mixed; boundary=b1", nested);
}

#[test]
fn heavy_an_object_or_a_form_has_a_million_fields_and_an_array_four() {
    assert_bytes_count_past(1_000_000, JSON, |n, space| {
        format!(r#"{{{}"":1}}{space}"#, numbered(n - 1, |n| format!(r#""{n}":1,"#)))
    });
    assert_bytes_count_past(4_000_000, JSON, |n, space| {
        format!("[{}1]{space}", "1,".repeat(n - 1))
    });
    assert_bytes_count_past(1_000_000, FORM, |n, space| {
        "a&".repeat(n - 1) + if space.is_empty() { "a" } else { "%61" }
    });
}

#[test]
fn an_xml_element_has_ten_thousand_attributes_and_names_of_children() {
    assert_bytes_count_past(10_000, XML, |n, space| {
        format!("<a{}/>{space}", numbered(n, |n| format!(" a{n}=''")))
    });
    // Names are only counted where a `*` stands for them.
    let read = reader("compare.ignore = ['a.*.c']", XML);
    let children = |count| format!("<a>{}</a>", numbered(count, |n| format!("<b{n}/>")));
    let has_fields = |count| read(children(count).as_bytes()).shape.has_fields;
    assert_eq!([10_000, 10_001].map(has_fields), [true, false]);
}

#[test]
fn xml_has_128_namespaces_of_512_bytes_in_scope() {
    assert_bytes_count_past(128, XML, |n, space| {
        format!("<a xmlns='u'><b{}/></a>{space}", numbered(n - 1, |n| format!(" xmlns:p{n}='u'")))
    });
    assert_bytes_count_past(512, XML, |n, space| format!("<a xmlns='{}'/>{space}", "u".repeat(n)));
}

#[test]
fn a_part_s_head_has_less_than_16_kib() {
    assert_bytes_count_past((16 << 10) - 1, UPLOAD, |size, space| {
        let name = "a".repeat(size - "Content-Disposition: form-data; name=\r\n\r\n".len());
        upload(&[(&format!("name={name}"), "x")]) + space
    });
}

#[test]
fn another_charset_is_read_up_to_8_mib() {
    // Either spelling has the same length.
    assert_bytes_count_past(8 * MIB, "text/xml; charset=windows-1252", |size, space| {
        let end = if space.is_empty() { "</a> " } else { "</a >" };
        format!("<a>é{}{end}", "x".repeat(size - "<a>é".len() - end.len()))
    });
}

#[test]
fn a_graphql_document_has_8_mib_50_000_tokens_and_128_levels() {
    fn assert_unread_past(limit: usize, document: impl Fn(usize) -> String) {
        let is_read = |size| {
            let body = document(size);
            let found = message("preset = 'graphql'", "application/graphql", body.as_bytes());
            found.operation != Operation::Unread
        };
        assert_eq!([limit, limit + 1].map(is_read), [true, false], "{limit}");
    }

    assert_unread_past(8 * MIB, |size| format!("mutation{{a}}#{}", "x".repeat(size - 12)));
    // Commas count, and so does the end.
    assert_unread_past(50_000, |tokens| format!("mutation{{a}}{}", ",".repeat(tokens - 5)));
    assert_unread_past(128, |levels| {
        format!("mutation{}{}", "{a".repeat(levels), "}".repeat(levels))
    });
}

#[test]
fn a_message_has_ten_thousand_attachments() {
    let is_read = |count| {
        let root = "--b\r\nContent-Type: text/xml\r\n\r\n<Envelope><Body><Op/></Body></Envelope>";
        let body = format!("{root}{}\r\n--b--", "\r\n--b\r\n\r\nx".repeat(count));
        let found = message("preset = 'soap'", "multipart/related; boundary=b", body.as_bytes());
        found.operation != Operation::Unread
    };
    assert_eq!([10_000, 10_001].map(is_read), [true, false]);
}
