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
	// metersPackets is for a rule that counts packets or bytes against a limit, or reads their payload.
	metersPackets
	logs
	hasVerdict
)

// ofWholeRule settles the traits of a rule from those of its parts. A limit that only thins out a log decides nothing.
func (t traits) ofWholeRule() traits {
	if t&(logs|hasVerdict) == logs {
		return t &^ metersPackets
	}
	return t
}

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
	case "log":
		return logs
	case "immediate", "reject":
		return hasVerdict
	case "match":
		return matchTraits(data.text(unix.NFTA_MATCH_NAME))
	case "target":
		return targetTraits(data.text(unix.NFTA_TARGET_NAME), data.find(unix.NFTA_TARGET_INFO))
	}
	if isMeter(string(name), data) {
		return metersPackets
	}
	return 0
}

// isMeter reports whether an expression counts packets or bytes against a limit, or reads the payload.
func isMeter(name string, data attributes) bool {
	const afterTransportHeader = 3 // NFT_PAYLOAD_INNER_HEADER
	switch name {
	case "ct":
		key := data.number(unix.NFTA_CT_KEY)
		return key == unix.NFT_CT_PKTS || key == unix.NFT_CT_BYTES || key == unix.NFT_CT_AVGPKT
	case "objref":
		kind := data.number(unix.NFTA_OBJREF_IMM_TYPE)
		return kind == unix.NFT_OBJECT_LIMIT || kind == unix.NFT_OBJECT_QUOTA
	case "payload":
		return data.number(unix.NFTA_PAYLOAD_BASE) == afterTransportHeader
	case "dynset":
		// It may keep a limit for each element of a set.
		name = string(data.find(unix.NFTA_DYNSET_EXPR).text(unix.NFTA_EXPR_NAME))
	}
	return name == "limit" || name == "quota"
}

// matchTraits judges an iptables match, of either backend.
func matchTraits(name []byte) traits {
	switch string(name) {
	case "owner", "cgroup":
		return matchesSocket
	case "limit", "hashlimit", "quota", "connbytes", "string", "u32", "bpf":
		return metersPackets
	}
	return 0
}

// targetTraits judges an iptables target, of either backend.
func targetTraits(name, options []byte) traits {
	switch string(name) {
	case "LOG", "NFLOG":
		return logs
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
