// Package nlquery holds what all of sluice's netlink queries have in common.
package nlquery

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Dump repeats a listing that a concurrent change has interrupted.
func Dump[T any](what string, list func() ([]T, error)) (items []T, err error) {
	const attempts = 10
	for range attempts {
		items, err = list()
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", what, err)
	}
	return items, nil
}

// IsGone reports whether err says that a link does not exist.
func IsGone(err error) bool {
	var notFound netlink.LinkNotFoundError
	return errors.As(err, &notFound) || errors.Is(err, unix.ENODEV)
}

// AddressFamily returns AF_INET or AF_INET6.
func AddressFamily(family model.Family) int {
	if family == model.IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
}
