package hostcheck

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// traits say what a rule does that concerns sluice.
type traits uint8

const (
	matchesSocket traits = 1 << iota
	usesZone
	usesPriority
)

// expressionTraits judges one expression of an nftables rule. It looks only at the
// attributes that it needs, so an expression of a later kernel cannot make it fail.
func expressionTraits(name []byte, data attributes) traits {
	const socketKey, keyTransparent, keyWildcard = 1, 0, 2 // NFTA_SOCKET_KEY, enum nft_socket_keys
	switch string(name) {
	case "meta":
		switch data.number(unix.NFTA_META_KEY) {
		case unix.NFT_META_SKUID, unix.NFT_META_SKGID, unix.NFT_META_CGROUP:
			return matchesSocket
		case unix.NFT_META_PRIORITY:
			return usesPriority
		}
	case "socket":
		// The keys "transparent" and "wildcard" are for transparent proxies. They test the receiving socket, not the
		// sender's.
		if key := data.number(socketKey); key != keyTransparent && key != keyWildcard {
			return matchesSocket
		}
	case "ct":
		if data.number(unix.NFTA_CT_KEY) == unix.NFT_CT_ZONE {
			return usesZone
		}
	case "match":
		return matchTraits(data.text(unix.NFTA_MATCH_NAME))
	case "target":
		return targetTraits(data.text(unix.NFTA_TARGET_NAME), data.find(unix.NFTA_TARGET_INFO))
	}
	return 0
}

// matchTraits judges an iptables match, of either backend.
func matchTraits(name []byte) traits {
	if string(name) == "owner" || string(name) == "cgroup" {
		return matchesSocket
	}
	return 0
}

// targetTraits judges an iptables target, of either backend.
func targetTraits(name, options []byte) traits {
	switch string(name) {
	case "CLASSIFY":
		return usesPriority
	case "CT":
		// Every revision of struct xt_ct_target_info begins with 16 bits of flags and then the zone.
		const zoneFromMark = 1 << 4
		if len(options) < 4 {
			return 0
		}
		flags, zone := binary.NativeEndian.Uint16(options), binary.NativeEndian.Uint16(options[2:])
		if zone != 0 || flags&zoneFromMark != 0 {
			return usesZone
		}
	}
	return 0
}
