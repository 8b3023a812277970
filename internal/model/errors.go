package model

import "errors"

// ErrUnservable marks a Failure that the Service itself causes: it exceeds a capacity, or claims another Service's
// frontend. Such a Failure is reported and retried like any other, but leaves the proxy healthy. Otherwise one bad
// Service would take every node out of service.
var ErrUnservable = errors.New("not served")
