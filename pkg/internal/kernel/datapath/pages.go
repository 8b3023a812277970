package datapath

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"math"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const pageSize = uint32(len(bpf.CPageOfEndpoints{}.Seeds))

// writePages stores a set's endpoints in pages, each of which lists endpoints of one weight, so that eBPF can walk a
// large set in few lookups. It returns the number of pages.
func (w *Writer) writePages(id model.PortID, set model.Set, weights map[netip.AddrPort]uint32) (uint32, error) {
	old := make([]bpf.CPageOfEndpoints, w.balancings.entries[uint64(id)].Lines[set].Pages)
	for index := range old {
		old[index] = w.pages.entries[choiceKey(id, set, uint32(index))]
	}
	pages := layPages(old, weights)
	for index := range pages {
		if err := w.pages.set(choiceKey(id, set, uint32(index)), pages[index]); err != nil {
			return 0, err
		}
	}
	return uint32(len(pages)), nil
}

// trimPages removes the pages that the entry does not count, last first so that a failure leaves no gap.
func (w *Writer) trimPages(id model.PortID, entry bpf.CBalancing) error {
	for _, set := range model.Sets() {
		count := entry.Lines[set].Pages
		for end := endOfRun(&w.pages, choiceKey(id, set, count)); end > count; end-- {
			if err := w.pages.remove(choiceKey(id, set, end-1)); err != nil {
				return err
			}
		}
	}
	return nil
}

// layPages keeps each endpoint on its page if it can, so that one change costs one write. Pages are written one by one,
// so an endpoint that moved could be on neither page for a moment, and source-hash would send its clients elsewhere.
func layPages(old []bpf.CPageOfEndpoints, weights map[netip.AddrPort]uint32) []bpf.CPageOfEndpoints {
	// After a large Service has shrunk, most of its pages would be empty, and would still be walked.
	if len(old) > 2*len(weights) {
		old = nil
	}
	pages, unplaced := make([]bpf.CPageOfEndpoints, len(old)), maps.Clone(weights)
	for index := range old {
		page := &old[index]
		for at := range min(page.Count, pageSize) {
			if addr := fromEndpoint(page.Endpoints[at]); unplaced[addr] == page.Weight {
				place(&pages[index], addr, page.Weight, page.Seeds[at])
				delete(unplaced, addr)
			}
		}
	}
	// searched holds, for each weight, the first page that may have room.
	searched := map[uint32]int{}
	for _, addr := range slices.SortedFunc(maps.Keys(unplaced), netip.AddrPort.Compare) {
		weight := unplaced[addr]
		index := searched[weight]
		for index < len(pages) && !hasRoom(&pages[index], weight) {
			index++
		}
		searched[weight] = index
		if index == len(pages) {
			pages = append(pages, bpf.CPageOfEndpoints{})
		}
		place(&pages[index], addr, weight, seedOf(addr))
	}
	for len(pages) > 0 && pages[len(pages)-1].Count == 0 {
		pages = pages[:len(pages)-1]
	}
	return pages
}

func hasRoom(page *bpf.CPageOfEndpoints, weight uint32) bool {
	return page.Count == 0 || page.Weight == weight && page.Count < pageSize
}

func place(page *bpf.CPageOfEndpoints, addr netip.AddrPort, weight uint32, seed uint64) {
	page.Weight, page.Endpoints[page.Count], page.Seeds[page.Count] = weight, toEndpoint(addr), seed
	page.Count++
}

// seedOf returns the hash of an endpoint that source-hash combines with the client's. Nodes that run different releases
// must pick the same endpoint, so this function must never change.
func seedOf(endpoint netip.AddrPort) uint64 {
	address := endpoint.Addr().As16()
	sum := sha256.Sum256(binary.BigEndian.AppendUint16(address[:], endpoint.Port()))
	return binary.BigEndian.Uint64(sum[:])
}

// rendezvous returns the endpoint that source-hash gives a client while none is failing or new.
// It repeats eBPF's rendezvous hashing in Go, to fill the nftables pool that the node's own clients use.
func rendezvous(client netip.Addr, weights map[netip.AddrPort]uint32) (winner netip.AddrPort) {
	mix := func(x uint64) uint64 {
		x *= 0x9e3779b97f4a7c15
		return (x ^ x>>32) * 0xd6e8feb86659fd93
	}
	address := client.As16()
	hash := mix(mix(binary.BigEndian.Uint64(address[:8])) ^ binary.BigEndian.Uint64(address[8:]))
	lowest := math.Inf(1)
	for endpoint, weight := range weights {
		uniform := float64((seedOf(endpoint)^hash)*0x9e3779b97f4a7c15) / (1 << 64)
		if rank := -math.Log1p(-uniform) / float64(weight); rank < lowest {
			lowest, winner = rank, endpoint
		}
	}
	return winner
}
