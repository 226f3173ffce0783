//! Redis as it is deployed, crashes at random, and limits.
