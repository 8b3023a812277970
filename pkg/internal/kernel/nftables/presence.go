package nftables

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Present reports whether the caller's network namespace has the table, and whether it has a marker route.
func Present() (table, active bool, err error) {
	s, err := openSocket()
	if err != nil {
		return false, false, fmt.Errorf("open nftables: %w", err)
	}
	defer s.close()
	tables, err := s.count(unix.NFT_MSG_GETTABLE, 0)
	if err != nil {
		return false, false, fmt.Errorf("look for nftables table inet %s: %w", tableName, err)
	}
	return tables > 0, anyMarker(&netlink.Handle{}), nil
}

// Remove deletes the markers and the table from the caller's network namespace. They need not exist.
func Remove() error { return errors.Join(removeMarkers(&netlink.Handle{}), removeTable()) }

func removeTable() error {
	s, err := openSocket()
	if errors.Is(err, errUnsupported) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	defer s.close()
	b := newTransaction()
	b.deleteTable()
	if err := s.commit(b); err != nil {
		return fmt.Errorf("delete nftables table inet %s: %w", tableName, err)
	}
	return nil
}

// Deactivate deletes the markers, so that the table leaves new flows alone.
func Deactivate() error { return removeMarkers(&netlink.Handle{}) }
