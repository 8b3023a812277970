package plugin

import (
	"fmt"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// nodeStatus is the part of `sluice status` in which healthy nodes agree.
type nodeStatus struct {
	Healthy   bool     `json:"healthy"`
	Problems  []string `json:"problems"`
	Warnings  []string `json:"warnings"`
	RelayOpen bool     `json:"relayOpen"`
	Daemon    *struct {
		Version string `json:"version"`
		Phase   string `json:"phase"`
		Hook    string `json:"hook"`
		Sync    struct {
			Services  int `json:"services"`
			Endpoints int `json:"endpoints"`
			Warnings  []struct {
				Message string `json:"message"`
			} `json:"warnings"`
			MissingGrants []struct {
				Grant string `json:"grant"`
			} `json:"missingGrants"`
		} `json:"sync"`
		DNS struct {
			Mode    string `json:"mode"`
			Cache   bool   `json:"cache"`
			Domain  string `json:"domain"`
			Problem string `json:"problem,omitempty"`
		} `json:"dns"`
	} `json:"daemon"`
}

func (s *nodeStatus) OK() bool { return s.Healthy }

func (s *nodeStatus) WriteText(t *report.Table) {
	t.Verdict(s.Healthy, s.Problems, s.Warnings)
	t.Row("Relay lane:", map[bool]string{true: "open", false: "closed"}[s.RelayOpen])
	d := s.Daemon
	if d == nil {
		return
	}
	t.Row("Daemon:", fmt.Sprintf("%s, version %s, hook %s", d.Phase, d.Version, report.OrDash(d.Hook)))
	t.Row("Serves:", fmt.Sprintf("%d Services, %d endpoints", d.Sync.Services, d.Sync.Endpoints))
	t.Row("DNS:", fmt.Sprintf("%s in %s, cache %s", d.DNS.Mode, d.DNS.Domain,
		map[bool]string{true: "on", false: "off"}[d.DNS.Cache]))
	if d.DNS.Problem != "" {
		t.Row("Warning:", d.DNS.Problem)
	}
	for _, grant := range d.Sync.MissingGrants {
		t.Row("Missing grant:", grant.Grant)
	}
	for _, warning := range d.Sync.Warnings {
		t.Row("Warning:", warning.Message)
	}
}
