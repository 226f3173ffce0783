//! `key.field`: the key is in the body.

use crate::support::*;

#[test]
fn the_field_is_the_key_in_json_forms_and_uploads() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "key.field = 'token'");
    let part = |name: &str, value: &str| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    for (media_type, body) in [
        ("application/json", r#"{"token": "a", "amount": AMOUNT}"#.to_owned()),
        (FORM, "token=b&amount=AMOUNT".to_owned()),
        ("multipart/form-data; boundary=b", part("token", "c") + &part("n", "AMOUNT") + "--b--"),
    ] {
        let send = |amount| proxy.keyless().body(media_type, body.replace("AMOUNT", amount)).send();
        let first = send("1").assert_fresh(201);
        send("1").assert_replays(&first);
        send("2").assert_error(422, "key_reused");
    }
    scene.assert_runs(3);
}

#[test]
fn a_header_wins_over_the_field() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "key.field = 'token'");
    let body = json!({"token": "k"});
    proxy.post("other").json(&body).send().assert_fresh(201);
    let first = proxy.keyless().json(&body).send().assert_fresh(201);
    proxy.post("k").json(&body).send().assert_replays(&first);
    proxy.post("").json(&body).send().assert_replays(&first);
}

#[test]
fn a_path_reaches_into_objects_and_arrays_and_follows_ignore_name_case() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "key.field = 'events.1.id'\ncompare.ignore_name_case = true");
    let first = proxy.keyless().json(json!({"events": [0, {"id": "a"}]})).send().assert_fresh(201);
    proxy.keyless().json(json!({"Events": [0, {"ID": "a"}]})).send().assert_replays(&first);
}

#[test]
fn a_number_and_its_string_are_one_key() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "key.field = 'token'\ncompare.ignore = ['token']");
    let first = proxy.keyless().json(json!({"token": 123})).send().assert_fresh(201);
    proxy.keyless().json(json!({"token": "123"})).send().assert_replays(&first);
}

#[test]
fn a_field_with_no_value_is_no_key() {
    let scene = &Scene::embedded();
    let optional = guard(scene, "key.field = 'token'");
    let required = guard(scene, "key.field = 'token'\nkey.required = true");
    for body in ["{}", r#"{"token": null}"#, r#"{"token": ""}"#, "{not json"] {
        required.keyless().json(body).send().assert_error(400, "key_required");
        optional.keyless().json(body).send().assert_fresh(201);
        optional.keyless().json(body).send().assert_fresh(201);
        assert_eq!(last_write(scene).body, body.as_bytes());
    }
}

#[test]
fn max_length_counts_the_characters_of_the_field() {
    let scene = &Scene::embedded();
    let proxy = guard(scene, "key.field = 'token'\nkey.max_length = 3");
    proxy.keyless().json(json!({"token": "äöü"})).send().assert_fresh(201);
    proxy.keyless().json(json!({"token": "abcd"})).send().assert_error(400, "key_invalid");
}
