package model

import "errors"

// ErrUnservable marks a Failure that is the Service's own: it does not fit, or it
// claims what another has. It is reported and retried like any other, but the
// proxy stays healthy, or one bad Service would take every node out of service.
var ErrUnservable = errors.New("not served")
