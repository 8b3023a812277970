package datapath

import (
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	nft "github.com/google/nftables"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

var native = binary.NativeEndian

// readSet returns the elements that a set or map of the nftables table has in the kernel.
func (r *rig) readSet(name string) map[string][]byte {
	table := &nft.Table{Family: nft.TableFamilyINet, Name: "sluice"}
	elements, err := new(nft.Conn).GetSetElements(&nft.Set{Table: table, Name: name})
	if err != nil {
		// Every second rewrite of the table gives its sets other names.
		elements, err = new(nft.Conn).GetSetElements(&nft.Set{Table: table, Name: name + "-b"})
	}
	must(r.t, err)
	values := map[string][]byte{}
	for _, element := range elements {
		values[string(element.Key)] = element.Val
	}
	return values
}

// tableEndpoints returns the IPv4 endpoints of the nftables table, by number.
func (r *rig) tableEndpoints() map[uint32]netip.AddrPort {
	endpoints := map[uint32]netip.AddrPort{}
	for tag, value := range r.readSet("endpoints-v4") {
		number := native.Uint32([]byte(tag)) - nftables.EndpointTag
		endpoints[number] = netip.AddrPortFrom(netip.AddrFrom4([4]byte(value)), be.Uint16(value[4:]))
	}
	return endpoints
}

func (r *rig) expectEqual(what string, diff string) {
	r.t.Helper()
	if diff != "" {
		r.t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// expectTable compares the nftables table with the map of members, and with the ports, which are all IPv4.
func (r *rig) expectTable(ports []Port) {
	r.t.Helper()
	// A retired number lasts for two sweeps.
	must(r.t, r.dropRetiredNumbers())
	must(r.t, r.dropRetiredNumbers())
	numbered, hairpins := map[uint32]netip.AddrPort{}, map[string][]byte{}
	must(r.t, each(r.maps, bpf.CMapMembers, func(key bpf.CMemberKey, member bpf.CMember) {
		endpoint := fromEndpoint(key.Endpoint)
		if _, taken := numbered[member.Number]; taken {
			r.t.Fatalf("two members have the number %d", member.Number)
		}
		numbered[member.Number] = endpoint
		if !member.Elsewhere {
			hairpins[string(slices.Repeat(endpoint.Addr().AsSlice(), 2))] = nil
		}
	}))
	r.expectEqual("endpoints", cmp.Diff(numbered, r.tableEndpoints(), cmpopts.EquateComparable(netip.AddrPort{})))
	r.expectEqual("hairpins", cmp.Diff(hairpins, r.readSet("hairpins-v4")))

	sets := map[string]map[string][]byte{"cluster-v4": {}, "external-v4": {}, "external-local-v4": {}}
	pools, choices, frontends := r.readSet("pools-v4"), r.readSet("choices"), 0
	for _, port := range ports {
		for _, frontend := range port.Frontends {
			key, set, members := tableKey(port.Key.Protocol, frontend.Addr), "external-v4", port.Cluster
			switch {
			case frontend.Kind == model.ClusterIP && port.InternalLocal:
				set, members = "cluster-v4", port.Local
			case frontend.Kind == model.ClusterIP:
				set = "cluster-v4"
			case port.ExternalLocal:
				set = "external-local-v4"
			}
			sets[set][key] = nil
			frontends++
			r.expectPool(port, members, drawable(pools[key], choices), numbered)
		}
	}
	for name, want := range sets {
		r.expectEqual(name, cmp.Diff(want, r.readSet(name)))
	}
	if len(pools) != frontends {
		r.t.Fatalf("%d frontends have pools, want %d", len(pools), frontends)
	}
}

func tableKey(protocol model.Protocol, addr netip.AddrPort) string {
	key := append(addr.Addr().AsSlice(), byte(protocol), 0, 0, 0)
	return string(append(be.AppendUint16(key, addr.Port()), 0, 0))
}

// drawable lists the priorities that the table may draw from a pool.
func drawable(pool []byte, choices map[string][]byte) (priorities []uint32) {
	for _, key := range slices.Sorted(maps.Keys(choices)) {
		if key[:4] == string(pool) {
			priorities = append(priorities, native.Uint32(choices[key]))
		}
	}
	return priorities
}

func (r *rig) expectPool(port Port, members []netip.AddrPort, priorities []uint32, numbered map[uint32]netip.AddrPort) {
	r.t.Helper()
	var drawn []netip.AddrPort
	for _, priority := range priorities {
		drawn = append(drawn, numbered[priority-nftables.EndpointTag])
	}
	slices.SortFunc(drawn, netip.AddrPort.Compare)
	right := slices.Equal(drawn, members)
	if len(port.Cluster)+len(port.Local) == 0 {
		right = slices.Equal(priorities, []uint32{nftables.Refuse})
	} else if port.Affinity > 0 && len(members) > 0 {
		right = len(drawn) == 1 && slices.Contains(members, drawn[0])
	}
	if !right {
		r.t.Fatalf("the table draws %v (%#x) from %v, for %+v", drawn, priorities, members, port)
	}
}
