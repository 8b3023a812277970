package nftables

import (
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// family holds the sets of one IP family, and what its rules must know of its header.
type family struct {
	header

	// endpoints maps a tag, EndpointTag plus an endpoint's number, to that endpoint's address and port.
	endpoints *set[uint32, target]
	// hairpins holds the addresses of the endpoints that are masqueraded when they reach themselves.
	hairpins countedSet

	// Each frontend is in exactly one of these sets, which decides how it is masqueraded. The maps below have the same
	// keys, but on Linux 6.1 a rule cannot use a map just to test for a key.
	cluster, external, externalLocal, nodePorts, nodePortsLocal *set[target, none]
	// pools and nodePortPools map a frontend to the tag of its pool.
	pools, nodePortPools *set[target, uint32]

	clusterIPs        countedSet
	nodePortAddresses *set[ip, none]
}

type header struct {
	version model.Family
	nfproto byte
	typeID  uint32
	// size is that of an address, and source and destination are offsets.
	size, source, destination uint32
	// originalSource and originalDestination are keys of the ct expression.
	originalSource, originalDestination uint32
}

func newFamily(version model.Family) *family {
	f := &family{header: header{
		version: version, nfproto: unix.NFPROTO_IPV4, typeID: typeIPv4, size: 4, source: 12, destination: 16,
		originalSource: unix.NFT_CT_SRC_IP, originalDestination: unix.NFT_CT_DST_IP,
	}}
	suffix := "-v4"
	if version == model.IPv6 {
		f.header = header{
			version: version, nfproto: unix.NFPROTO_IPV6, typeID: typeIPv6, size: 16, source: 8, destination: 24,
			originalSource: unix.NFT_CT_SRC_IP6, originalDestination: unix.NFT_CT_DST_IP6,
		}
		suffix = "-v6"
	}
	f.endpoints = newMap("endpoints"+suffix, priorityType(), f.endpointType())
	f.hairpins = countedSet{newSet("hairpins"+suffix, f.pairType()), map[ip]int32{}}
	f.cluster = newSet("cluster"+suffix, f.frontendType())
	f.external = newSet("external"+suffix, f.frontendType())
	f.externalLocal = newSet("external-local"+suffix, f.frontendType())
	f.nodePorts = newSet("nodeports"+suffix, nodePortType())
	f.nodePortsLocal = newSet("nodeports-local"+suffix, nodePortType())
	f.pools = newMap("pools"+suffix, f.frontendType(), priorityType())
	f.nodePortPools = newMap("nodeport-pools"+suffix, nodePortType(), priorityType())
	f.clusterIPs = countedSet{newSet("cluster-ips"+suffix, f.addressType()), map[ip]int32{}}
	f.nodePortAddresses = newSet("nodeport-addresses"+suffix, f.addressType())
	return f
}

func (f *family) sets() []anySet {
	return []anySet{
		f.endpoints, f.hairpins, f.cluster, f.external, f.externalLocal, f.nodePorts, f.nodePortsLocal,
		f.pools, f.nodePortPools, f.clusterIPs, f.nodePortAddresses,
	}
}

// setsFor returns the set and the map that hold a frontend.
func (f *family) setsFor(frontend Frontend) (*set[target, none], *set[target, uint32]) {
	switch {
	case frontend.Kind == model.ClusterIP:
		return f.cluster, f.pools
	case frontend.Kind == model.NodePort && frontend.ExternalLocal:
		return f.nodePortsLocal, f.nodePortPools
	case frontend.Kind == model.NodePort:
		return f.nodePorts, f.nodePortPools
	case frontend.ExternalLocal:
		return f.externalLocal, f.pools
	}
	return f.external, f.pools
}

// countedSet holds an address for as long as anything uses it.
type countedSet struct {
	*set[ip, none]
	users map[ip]int32
}

func (s countedSet) acquire(addr ip) {
	s.users[addr]++
	s.put(addr, none{})
}

func (s countedSet) release(addr ip) {
	s.users[addr]--
	if s.users[addr] == 0 {
		delete(s.users, addr)
		s.remove(addr)
	}
}
