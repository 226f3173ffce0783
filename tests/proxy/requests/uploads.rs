//! Which multipart uploads are the same request.

use crate::support::*;

/// A `Content-Type` and a body.
type Upload = (String, String);

/// Each part is its headers, an empty line and its content.
fn upload(boundary: &str, parts: &[impl AsRef<str>]) -> Upload {
    let delimiter = boundary.trim_matches('"');
    let parts = parts.iter().map(|part| format!("--{delimiter}\r\n{}\r\n", part.as_ref()));
    let body = format!("{}--{delimiter}--\r\n", parts.collect::<String>());
    (format!("multipart/form-data; boundary={boundary}"), body)
}

fn part(parameters: &str, content: &str) -> String {
    format!("Content-Disposition: form-data; {parameters}\r\n\r\n{content}")
}

fn typed(media_type: &str, parameters: &str, content: &str) -> String {
    format!("Content-Type: {media_type}\r\n{}", part(parameters, content))
}

fn request(proxy: &Proxy, (media_type, body): &Upload) -> Request {
    proxy.keyless().body(media_type, body.as_str())
}

#[track_caller]
fn assert_parts(config: &str, pairs: &[(&[String], &[String], Retry)]) {
    let scene = Scene::embedded();
    let proxy = scene.patient(config);
    for (first, second, expected) in pairs {
        let [one, two] =
            [upload("one", first), upload("two", second)].map(|it| request(&proxy, &it));
        assert_eq!(retry(one, two), *expected, "{first:?}, then {second:?}");
    }
}

#[test]
fn curl_browsers_and_dotnet_spell_one_upload() {
    let quoted = [
        "Content-Disposition: form-data; name=\"title\"\r\n\r\nLebenslauf",
        "Content-Disposition: form-data; name=\"file\"; filename=\"résumé 1.pdf\"\r\n\
         Content-Type: application/pdf\r\n\r\n%PDF\r\n--\0",
    ];
    // .NET quotes the boundary but not the names, types its text, and encodes a file name twice.
    let dotnet = [
        "Content-Type: text/plain; charset=utf-8\r\n\
         Content-Disposition: form-data; name=title\r\n\r\nLebenslauf",
        "Content-Type: application/pdf\r\nContent-Disposition: form-data; name=file; \
         filename=\"=?utf-8?B?csOpc3Vtw6kgMS5wZGY=?=\"; \
         filename*=utf-8''r%C3%A9sum%C3%A9%201.pdf\r\n\r\n%PDF\r\n--\0",
    ];
    let spellings = [
        upload("------------------------d74496d66958873e", &quoted),
        upload("----WebKitFormBoundary7MA4YWxkTrZu0gW", &quoted),
        upload("----geckoformboundary9c1f6b3e0a7d4e25b8c3f1a6d2e7b094", &quoted),
        upload("\"3f2b8c1e-7a54-4d09-9e6b-0c5d1a2f8e47\"", &dotnet),
    ];
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    for (first, second) in spellings.iter().zip(spellings.iter().cycle().skip(1)) {
        assert_eq!(retry(request(&proxy, first), request(&proxy, second)), Replayed, "{second:?}");
        let call = scene.upstream.writes().pop().unwrap();
        assert_eq!(
            (call.header("Content-Type"), &*call.body),
            (Some(&*first.0), first.1.as_bytes())
        );
    }
}

#[test]
fn the_spelling_and_order_of_different_parts_do_not_matter() {
    let (a, b) = (part("name=a", "1"), part("name=b", "2"));
    assert_parts(
        "",
        &[
            (&[a.clone(), b.clone()], &[b, a], Replayed),
            (
                &[part("name=a", "1")],
                &[typed("Text/Plain; charset=x", "name=\"a\"", "1")],
                Replayed,
            ),
            (
                &[part("name=f; filename=a.txt", "1")],
                &[part("filename*=UTF-8''a.txt; filename=other; name=f", "1")],
                Replayed,
            ),
        ],
    );
}

#[test]
fn each_name_file_name_media_type_and_content_matters() {
    let (one, two) = (part("name=a", "1"), part("name=a", "2"));
    let file = |name| [part(&format!("name=f; {name}"), "1")];
    assert_parts(
        "",
        &[
            (&[part("name=a", "1")], &[part("name=A", "1")], Reused),
            (&[part("name=a", "1")], &[part("name=a", "1\r\n")], Reused),
            (&[part("name=a", "1")], &[typed("text/csv", "name=a", "1")], Reused),
            (&[part("name=a", "1")], &[one.clone(), part("name=b", "")], Reused),
            (&file("filename=a"), &file("filename=b"), Reused),
            (&file("filename=a"), &file("filename=a; filename*=utf-8''b"), Reused),
            (&[one.clone(), two.clone()], &[two, one], Reused),
        ],
    );
}

#[test]
fn a_large_file_is_compared_and_forwarded_whole() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let half = "0123456789abcdef".repeat(1 << 17);
    let with =
        |boundary, middle| upload(boundary, &[part("name=f", &format!("{half}{middle}{half}"))]);
    let first = request(&proxy, &with("one", 'a'));
    assert_eq!(retry(first.clone(), request(&proxy, &with("other", 'a'))), Replayed);
    assert_eq!(retry(first, request(&proxy, &with("one", 'b'))), Reused);
    assert!(scene.upstream.writes()[0].body == with("one", 'a').1.as_bytes());
}

#[test]
fn a_preamble_does_not_matter_unless_the_upload_is_broken() {
    let scene = Scene::embedded();
    let proxy = scene.patient("");
    let (media_type, whole) = upload("b", &[part("name=a", "1")]);
    let with = |body: &str| proxy.keyless().body(&media_type, body);
    let unfinished = whole.trim_end_matches("--b--\r\n");
    assert_eq!(retry(with(&whole), with(&format!("Preamble\r\n{whole}"))), Replayed);
    assert_eq!(retry(with(unfinished), with(&format!("Preamble\r\n{unfinished}"))), Reused);
    assert_eq!(retry(with(unfinished), with(unfinished)), Replayed);
}

#[test]
fn compare_settings_take_a_parts_name_as_its_path() {
    assert_parts(
        "[defaults.compare]\nignore_name_case = true\nignore = ['at']
        ignore_value_case = ['kind']",
        &[
            (&[part("name=Title", "x")], &[part("name=title", "x")], Replayed),
            (&[part("name=At", "1")], &[part("name=at", "2")], Replayed),
            (&[part("name=kind", "Box")], &[part("name=kind", "BOX")], Replayed),
            (&[part("name=title", "Box")], &[part("name=title", "BOX")], Reused),
        ],
    );
}
