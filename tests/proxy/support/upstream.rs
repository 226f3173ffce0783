//! A scripted upstream that keeps every call.

use std::{
    io::{
        BufReader, Write, {self},
    },
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, Weak},
    thread::{
        JoinHandle, {self},
    },
};

use serde_json::{Value, json};

use super::{Headers, PATIENCE, free_port, process::is_listening, until, wire};

pub struct Upstream {
    pub port: u16,
    shared: Arc<Shared>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
}

type Handler = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;
type Script = Box<dyn FnOnce(&mut BufReader<TcpStream>) -> io::Result<()> + Send>;

struct Shared {
    state: Mutex<State>,
    released: Condvar,
}

struct State {
    handler: Handler,
    calls: Vec<Arc<Call>>,
    writes: usize,
    is_holding: bool,
    is_listening: bool,
    sockets: Vec<Weak<TcpStream>>,
}

#[derive(Debug)]
pub struct Call {
    pub method: String,
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub trailers: Headers,
    /// Among the writes, from 1.
    pub number: usize,
    /// Tells one connection from another.
    pub peer_port: u16,
}

pub enum Reply {
    Whole(u16, Headers, Vec<u8>),
    /// Takes over the connection, which is closed afterwards.
    Script(Script),
}

/// The default handler.
pub fn created(call: &Call) -> Reply {
    Reply::json(201, json!({ "id": call.number }))
        .header("ETag", format!("\"v{}\"", call.number))
        .header("Location", format!("/orders/{}", call.number))
}

impl Upstream {
    pub fn start() -> Self {
        let state = Mutex::new(State {
            handler: Arc::new(created),
            calls: Vec::new(),
            writes: 0,
            is_holding: false,
            is_listening: false,
            sockets: Vec::new(),
        });
        let shared = Arc::new(Shared { state, released: Condvar::new() });
        let upstream = Self { port: free_port(), shared, acceptor: Mutex::default() };
        upstream.listen();
        upstream
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn on(&self, handler: impl Fn(&Call) -> Reply + Send + Sync + 'static) {
        self.shared.state.lock().unwrap().handler = Arc::new(handler);
    }

    /// Writes wait before their handler until [`Self::release`].
    pub fn hold(&self) {
        self.shared.state.lock().unwrap().is_holding = true;
    }

    pub fn release(&self) {
        self.shared.state.lock().unwrap().is_holding = false;
        self.shared.released.notify_all();
    }

    pub fn calls(&self) -> Vec<Arc<Call>> {
        self.shared.state.lock().unwrap().calls.clone()
    }

    pub fn writes(&self) -> Vec<Arc<Call>> {
        self.calls().into_iter().filter(|call| call.is_write()).collect()
    }

    /// Starts again after [`Self::stop`].
    pub fn listen(&self) {
        let listener = TcpListener::bind(("127.0.0.1", self.port)).unwrap();
        let shared = self.shared.clone();
        shared.state.lock().unwrap().is_listening = true;
        *self.acceptor.lock().unwrap() = Some(thread::spawn(move || {
            for socket in listener.incoming().flatten().map(Arc::new) {
                let mut state = shared.state.lock().unwrap();
                if !state.is_listening {
                    return;
                }
                state.sockets.retain(|socket| socket.strong_count() > 0);
                state.sockets.push(Arc::downgrade(&socket));
                let shared = shared.clone();
                thread::spawn(move || shared.serve(&socket));
            }
        }));
    }

    /// Closes the port and every connection.
    pub fn stop(&self) {
        let Some(acceptor) = self.acceptor.lock().unwrap().take() else { return };
        self.shared.state.lock().unwrap().is_listening = false;
        drop(TcpStream::connect(("127.0.0.1", self.port)));
        acceptor.join().unwrap();
        until("the port to close", || !is_listening(self.port));
        for socket in self.shared.state.lock().unwrap().sockets.iter().filter_map(Weak::upgrade) {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Upstream {
    fn drop(&mut self) {
        self.release();
        self.stop();
    }
}

impl Shared {
    fn serve(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut connection = BufReader::new(socket.try_clone()?);
        loop {
            let line = wire::read_line(&mut connection)?;
            let mut words = line.split(' ').map(String::from);
            let (method, target) = (words.next().unwrap(), words.next().unwrap());
            let headers = Headers::read(&mut connection)?;
            let (body, trailers) = wire::read_body(&mut connection, &headers)?;
            let peer_port = socket.peer_addr()?.port();

            let mut state = self.state.lock().unwrap();
            let number = state.writes + 1;
            let call =
                Arc::new(Call { method, target, headers, body, trailers, number, peer_port });
            state.writes += usize::from(call.is_write());
            state.calls.push(call.clone());
            let is_held = |state: &mut State| state.is_holding && call.is_write();
            let state = self.released.wait_timeout_while(state, PATIENCE, is_held).unwrap().0;
            let handler = state.handler.clone();
            drop(state);

            match handler(&call) {
                Reply::Script(script) => return script(&mut connection),
                Reply::Whole(status, mut headers, body) => {
                    if status != 204 {
                        headers.push("Content-Length", body.len());
                    }
                    let head = format!("HTTP/1.1 {status} \r\n{}", headers.to_wire());
                    connection.get_mut().write_all(&[head.as_bytes(), &body].concat())?;
                }
            }
        }
    }
}

impl Call {
    pub fn is_write(&self) -> bool {
        !["GET", "HEAD", "OPTIONS"].contains(&self.method.as_str())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

impl Reply {
    /// Takes JSON as text or as a `Value`.
    pub fn json(status: u16, body: impl ToString) -> Self {
        Self::bytes(status, body.to_string()).header("Content-Type", "application/json")
    }

    pub fn bytes(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self::Whole(status, Headers::default(), body.into())
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        if let Self::Whole(_, headers, _) = &mut self {
            headers.push(name, value);
        }
        self
    }

    /// Closes the connection with no answer.
    pub fn hang_up() -> Self {
        Self::raw("")
    }

    /// Writes these bytes and closes the connection.
    pub fn raw(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self::script(move |connection| connection.get_mut().write_all(&bytes))
    }

    pub fn script(
        script: impl FnOnce(&mut BufReader<TcpStream>) -> io::Result<()> + Send + 'static,
    ) -> Self {
        Self::Script(Box::new(script))
    }
}
