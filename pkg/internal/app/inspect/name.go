package inspect

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/miekg/dns"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// nameTimeout leaves time to try each search suffix even when the DNS servers do not answer.
const nameTimeout = 25 * time.Second

// ExplainName says what a name would resolve to for a client, and who would answer.
func (n *Node) ExplainName(
	ctx context.Context, from netip.Addr, name string, qtype uint16,
) (*report.NameExplanation, error) {
	if n.daemon == nil {
		return nil, fmt.Errorf("only the daemon can explain a name: %w", n.silence)
	}
	ctx, cancel := context.WithTimeout(ctx, nameTimeout)
	defer cancel()
	found, err := admin.FetchName(ctx, n.stateDir, from, name, qtype)
	e := &report.NameExplanation{Name: name, Type: dns.Type(qtype).String(), NameExplanation: found}
	if from.IsValid() {
		e.From = from.String()
	}
	return e, err
}
