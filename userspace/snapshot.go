package userspace

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
	"github.com/sluice-proxy/sluice/userspace/internal/tcp"
	"github.com/sluice-proxy/sluice/userspace/internal/udp"
)

// snapshotVersion rises only when an older release would misread a snapshot.
// Fields that it does not know it ignores.
const snapshotVersion = 1

type state struct {
	Version int       `json:"version"`
	TCP     tcp.State `json:"tcp"`
	UDP     udp.State `json:"udp"`
}

func (p *plane) Export() (*contract.Snapshot, error) {
	p.pause()
	p.gate.Yield()
	var bundle sock.Bundle
	connections, err := p.tcp.Export(&bundle)
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(state{Version: snapshotVersion, TCP: connections, UDP: p.udp.Export(&bundle)})
	return &contract.Snapshot{Descriptors: bundle.Descriptors, State: encoded}, err
}

func (p *plane) Import(snapshot *contract.Snapshot) error {
	bundle := sock.Bundle{Descriptors: snapshot.Descriptors}
	defer bundle.Close()
	var s state
	if err := json.Unmarshal(snapshot.State, &s); err != nil {
		return fmt.Errorf("read the relay's snapshot: %w", err)
	}
	if s.Version != snapshotVersion {
		return fmt.Errorf("%w: it has version %d, and this release reads %d", contract.ErrSnapshotVersion, s.Version, snapshotVersion)
	}
	return errors.Join(p.tcp.Import(s.TCP, &bundle), p.udp.Import(s.UDP, &bundle))
}
