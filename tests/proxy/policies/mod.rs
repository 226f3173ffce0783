//! Callers, keyless writes, quotas, references and recovery.
