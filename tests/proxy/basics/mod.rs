//! Starting, routing, comparing, storing, replaying and plain proxying.

mod records;
