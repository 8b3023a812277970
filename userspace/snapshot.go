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

// snapshotVersion rises only when an older release would misread a snapshot. A new field needs no new version, since a
// release ignores the fields that it does not know.
const snapshotVersion = 2

// format1Snapshot is the version of a relay that had no namespace, and all its sockets on the node.
const format1Snapshot = 1

type state struct {
	Version   int       `json:"version"`
	Namespace int       `json:"namespace"`
	TCP       tcp.State `json:"tcp"`
	UDP       udp.State `json:"udp"`
}

func (p *plane) Export() (*contract.Snapshot, error) {
	p.Pause()
	p.gate.Yield()
	var bundle sock.Bundle
	connections, err := p.tcp.Export(&bundle)
	if err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(state{
		Version: snapshotVersion, Namespace: bundle.Add(p.namespace.FD()), TCP: connections, UDP: p.udp.Export(&bundle),
	})
	return &contract.Snapshot{Descriptors: bundle.Descriptors, State: encoded}, err
}

func (p *plane) Import(snapshot *contract.Snapshot) error {
	bundle := sock.Bundle{Descriptors: snapshot.Descriptors}
	defer bundle.Close()
	var s state
	if err := json.Unmarshal(snapshot.State, &s); err != nil {
		return fmt.Errorf("read the relay's snapshot: %w", err)
	}
	if s.Version == format1Snapshot {
		return p.tcp.Import(s.TCP.OfFormat1(), &bundle)
	}
	if s.Version != snapshotVersion {
		return fmt.Errorf("%w: it has version %d, and this release reads %d", contract.ErrSnapshotVersion, s.Version,
			snapshotVersion)
	}
	if p.namespace != nil {
		return errors.New("import the relay's namespace: this relay has one already")
	}
	namespace, err := bundle.Take(s.Namespace)
	if err == nil {
		p.namespace, err = sock.AdoptNamespace(namespace)
	}
	if err != nil {
		return fmt.Errorf("import the relay's namespace: %w", err)
	}
	return errors.Join(p.tcp.Import(s.TCP, &bundle), p.udp.Import(s.UDP, &bundle))
}
